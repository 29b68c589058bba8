"""The name and the labels that tie an inference service to its submission and installation."""

import base64
import hashlib
from typing import Any

from modelyard.errors import BlockedError
from modelyard.schemas.service import ServiceId

INSTALLATION = "modelyard/installation"
SERVICE = "modelyard/service"
REVISION = "modelyard/revision"
"""An annotation that tells the pods of the present template from those that it replaces."""
_GENERATION = "modelyard/generation"
_PROFILER_RUN = "modelyard/profiler-run"
_SUBMISSION = "modelyard/submission-id"  # an annotation, since not every id is a valid label

# KServe makes the host NAME-predictor-NAMESPACE and the label isvc.NAME-predictor. It checks
# the length of neither, and a service with one that is too long just never comes up. A Deployment
# has the same name, so that a service keeps it when the operator changes the back end.
_LABEL_LENGTH = 63
_LONGEST_NAME = _LABEL_LENGTH - len("isvc.-predictor")
_ROOM_FOR_WORDS = 24
_ROOM_FOR_A_HASH = 10


def name_length(namespace: str) -> int:
    """How long a name may be in this namespace."""
    room = _LABEL_LENGTH - len("-predictor-")
    if len(namespace) > room - _ROOM_FOR_A_HASH:
        raise BlockedError(
            "namespace_too_long",
            f"A host name has no room for a model beside the namespace {namespace}. "
            f"Set kube_namespace to one of {room - _ROOM_FOR_A_HASH} characters or fewer.",
        )
    return min(_LONGEST_NAME, room - len(namespace))


def name_of(service: ServiceId, namespace: str) -> str:
    length = name_length(namespace)
    if length >= _ROOM_FOR_WORDS:
        return service.name(length)
    digest = base64.b32encode(hashlib.sha256(service.key.encode()).digest())
    return ("p" if service.is_profiler else "m") + digest.decode().lower()[: length - 1]


def metadata_of(service: ServiceId, namespace: str, installation: str) -> dict[str, Any]:
    """Its pods get the same labels and annotations."""
    name = name_of(service, namespace)
    labels = {
        "app.kubernetes.io/managed-by": "modelyard",
        "app.kubernetes.io/component": "model",
        INSTALLATION: installation,
        SERVICE: name,
        _GENERATION: str(service.generation),
    }
    if service.is_profiler:
        labels[_PROFILER_RUN] = str(service.profiler_run)
    return {
        "name": name,
        "namespace": namespace,
        "labels": labels,
        "annotations": {_SUBMISSION: service.key},
    }


def installation_of(thing: dict[str, Any]) -> str | None:
    installation: str | None = thing["metadata"].get("labels", {}).get(INSTALLATION)
    return installation


def revision_of(thing: dict[str, Any]) -> str | None:
    revision: str | None = thing["metadata"].get("annotations", {}).get(REVISION)
    return revision


def id_of(thing: dict[str, Any]) -> ServiceId | None:
    """Of a service or its pod. None if it lacks modelyard's marks."""
    metadata = thing["metadata"]
    try:
        run = metadata["labels"].get(_PROFILER_RUN)
        generation = int(metadata["labels"][_GENERATION])
        submission_id = metadata["annotations"][_SUBMISSION]
        return ServiceId(submission_id, generation, None if run is None else int(run))
    except (KeyError, ValueError):
        return None
