"""Reads from an InferenceService and its pods whether it serves, and if not, why not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.stages import now
from modelyard.serving import Delay
from modelyard.serving.engines import load_failure, root_cause
from modelyard.serving.kubernetes.template import CONTAINER, LOADER

Object = dict[str, Any]

STOP = "serving.kserve.io/stop"
"""With this annotation KServe removes the Deployment, and keeps the InferenceService."""

_SHORTAGE = re.compile(r"\bInsufficient \S")
_FAILED = ("BlockedByFailedLoad", "InvalidSpec")
_PULL_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_UNDER_WAY = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_UNREADY_SECONDS = 60


@dataclass(frozen=True)
class Crash:
    """The latest end of a container that should have gone on running."""

    pod: str
    container: str
    count: int
    restarted: bool
    ending: Object

    def error(self, log: str) -> PermanentError:
        if self.ending.get("reason") == "OOMKilled":
            return PermanentError(
                "out_of_memory",
                f"The container {self.container} was killed for passing its memory limit. Use a "
                "smaller model, or have the operator raise the limit.",
            )
        words = root_cause(log) or root_cause(self.ending.get("message", ""))
        words = words or f"It ended with status {self.ending.get('exitCode')}."
        if self.container == CONTAINER:
            return load_failure(words)
        if self.container == LOADER:
            return PermanentError(
                "load_failed",
                f"The pod's {LOADER} failed: {words} The operator should check its image and its "
                "variables in predictor_overrides.",
            )
        return PermanentError(
            "download_failed",
            f"The pod's {self.container} failed: {words} The operator should check the S3 keys "
            "of the serving pods' ServiceAccount.",
        )


def endpoint(service: Object) -> str | None:
    """The address inside the cluster of a service that is ready. `status.url` is the outside's."""
    if not says_ready(service) or is_terminating(service) or is_stopped(service):
        return None
    url: str | None = service["status"].get("address", {}).get("url")
    return url and url.rstrip("/")


def says_ready(service: Object) -> bool:
    return _condition(service, "Ready").get("status") == "True"


def is_stopped(service: Object) -> bool:
    return str(service["metadata"].get("annotations", {}).get(STOP)).lower() == "true"


def is_terminating(thing: Object) -> bool:
    return "deletionTimestamp" in thing["metadata"]


def seconds_since(timestamp: str | None) -> float:
    return (now() - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0.0


def is_alive(service: Object) -> bool:
    """A service that is unready for a moment, with no failure behind that, has not died."""
    ready = _condition(service, "Ready")
    if is_terminating(service) or is_stopped(service):
        return False
    if says_ready(service):
        return True
    lately = seconds_since(ready.get("lastTransitionTime")) < _UNREADY_SECONDS
    return lately and _model_status(service).get("transitionStatus") not in _FAILED


def invalid_spec(service: Object) -> PermanentError | None:
    if _model_status(service).get("transitionStatus") != "InvalidSpec":
        return None
    message = f"KServe refuses the InferenceService: {_last_failure(service)}"
    return PermanentError("bad_manifest", message)


def crashes(pods: list[Object]) -> Iterator[Crash]:
    for pod, container in _containers(pods):
        state = container.get("state", {})
        ended = state.get("terminated")
        ending = ended or container.get("lastState", {}).get("terminated")
        finished = ended and not ended.get("exitCode") and container["name"] != CONTAINER
        if ending and not finished and not container.get("ready"):
            count = container.get("restartCount", 0) + ("running" not in state)
            yield Crash(pod["metadata"]["name"], container["name"], count, not ended, ending)


def delay(service: Object, pods: list[Object]) -> Delay | None:
    """What keeps the service from being ready. None while it simply loads."""
    for _, container in _containers(pods):
        waiting = container.get("state", {}).get("waiting", {})
        reason = waiting.get("reason")
        said = waiting.get("message") or reason
        if reason in _PULL_TROUBLE:
            cure = "The operator should check its name and the pull secrets."
            message = f"The image {container.get('image')} cannot be pulled ({said}). {cure}"
            return Delay("image_pull_failed", message)
        if reason and reason not in _UNDER_WAY:
            return Delay("pod_refused", f"The container cannot be started ({said}).")
    for pod in pods:
        scheduled, status = _condition(pod, "PodScheduled"), pod.get("status", {})
        if scheduled.get("status") == "False":
            cure = "The operator can add GPUs, lower max_services or check node_selector."
            message = f"No node can take its pod ({scheduled.get('message')}). {cure}"
            return Delay("unschedulable", message, bool(_SHORTAGE.search(message)))
        if status.get("phase") == "Failed" and len(pods) == 1:
            return Delay("pod_evicted", f"Its node gave up its pod ({status.get('message')}).")
    return None if pods else _without_pods(service)


def _without_pods(service: Object) -> Delay | None:
    predictor = _condition(service, "PredictorReady")
    if _model_status(service).get("transitionStatus") == "BlockedByFailedLoad":
        error = load_failure(root_cause(_last_failure(service)) or "KServe gives no reason.")
        return Delay(error.code, error.message)
    if predictor.get("reason") in ("FailedCreate", "ReconcileFailed"):
        return Delay("pod_refused", f"Its pod cannot be made ({predictor.get('message')}).")
    age = seconds_since(service["metadata"].get("creationTimestamp"))
    if not service.get("status") and age > _UNREADY_SECONDS:
        cure = "The operator should check that it runs."
        return Delay("no_controller", f"KServe's controller has not taken it up. {cure}")
    return None


def _containers(pods: list[Object]) -> Iterator[tuple[Object, Object]]:
    for pod in pods:
        for field in ("initContainerStatuses", "containerStatuses"):
            for container in pod.get("status", {}).get(field, ()):
                yield pod, container


def _condition(thing: Object, kind: str) -> Object:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == kind), {})


def _model_status(service: Object) -> Object:
    status: Object = service.get("status", {}).get("modelStatus", {})
    return status


def _last_failure(service: Object) -> str:
    """Stale unless `transitionStatus` tells of a failure: KServe never clears it."""
    failure = _model_status(service).get("lastFailureInfo", {})
    return str(failure.get("message") or failure.get("reason") or "")
