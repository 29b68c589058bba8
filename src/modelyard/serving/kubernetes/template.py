"""Renders the Deployment or InferenceService that runs a model's pods, and reads one back."""

import hashlib
import json
import re

from modelyard.serving import ServiceSpec
from modelyard.serving.kubernetes.naming import REVISION, SERVICE, metadata_of
from modelyard.serving.kubernetes.pod import (
    DOWNLOADER,
    ENGINE,
    IN_KSERVE,
    KSERVE_ENGINE,
    Object,
    merged,
    overridden,
    pod_spec,
    renamed,
)
from modelyard.serving.kubernetes.sizing import replicas_of
from modelyard.settings import Settings

_CONTEXT = re.compile(r"--max.model.len[ =](\S+)")


def render(spec: ServiceSpec, settings: Settings, installation: str) -> Object:
    """What these settings give a new service."""
    kind = render_deployment if settings.serving == "deployment" else render_inference_service
    return kind(spec, settings, installation)


def render_deployment(spec: ServiceSpec, settings: Settings, installation: str) -> Object:
    metadata = metadata_of(spec.id, settings.kube_namespace, installation)
    replicas, pod = replicas_of(spec, settings), pod_spec(spec, settings, installation)
    pod = overridden(pod | _spread(replicas, metadata), spec, settings)
    _mark_revision(metadata, pod)
    # In an override these two mean what they do to KServe.
    marks = {field: pod.pop(field, {}) | metadata[field] for field in ("labels", "annotations")}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata,
        "spec": {
            "replicas": replicas,
            "strategy": _strategy(replicas, unavailable=1),
            "selector": _selector(metadata),
            "template": {"metadata": marks, "spec": pod},
        },
    }


def render_inference_service(spec: ServiceSpec, settings: Settings, installation: str) -> Object:
    metadata = metadata_of(spec.id, settings.kube_namespace, installation)
    metadata["labels"]["networking.kserve.io/visibility"] = "cluster-local"  # vLLM asks no key
    metadata["annotations"]["serving.kserve.io/deploymentMode"] = "Standard"
    replicas = replicas_of(spec, settings)
    # KServe adds its own downloader, unless the pod has a container of that one's name.
    pod = pod_spec(spec, settings, installation, downloads=_has_our_downloader(settings))
    source = {"name": "STORAGE_URI", "value": spec.artifact.uri.rstrip("/") + "/"}  # a raw prefix
    pod["containers"][0] = merged({"env": [source]}, pod["containers"][0])
    pod |= _spread(replicas, metadata) | {
        "minReplicas": replicas,
        "maxReplicas": replicas,
        # KServe says Ready only while its Deployment is Available, which one pod must suffice for.
        "deploymentStrategy": _strategy(replicas, unavailable=replicas - 1),
    }
    predictor = renamed(overridden(pod, spec, settings), IN_KSERVE)
    if (strategy := predictor.get("deploymentStrategy", {})).get("type") == "Recreate":
        strategy.pop("rollingUpdate", None)
    _mark_revision(metadata, predictor)
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": metadata,
        "spec": {"predictor": predictor},
    }


def context_of(service: Object) -> int | None:
    """As it was applied, whatever the settings are now. None if the operator gave no number."""
    given = _CONTEXT.findall(" ".join(engine_of(_pod_of(service)).get("args", ())))
    return int(given[-1]) if given and given[-1].isdecimal() else None


def engine_name_of(service: Object) -> str:
    is_predictor = "modelyard.services.predictor" in engine_of(_pod_of(service)).get("command", ())
    return "predictor" if is_predictor else "vllm"


def gpus_of(service: Object, gpu_resource: str) -> int:
    """Of all its pods, as it was applied."""
    containers = _pod_of(service)["containers"]
    limits = (each.get("resources", {}).get("limits", {}) for each in containers)
    return sum(int(each.get(gpu_resource, 0)) for each in limits) * _pod_count(service)


def devices_of(service: Object, gpu_resource: str) -> int:
    """Its GPUs, or its pods if they have none."""
    return gpus_of(service, gpu_resource) or _pod_count(service)


def engine_of(pod: Object) -> Object:
    """The container, in a pod's spec. A mesh may have put its own before it."""
    containers: list[Object] = pod["containers"]
    return next((it for it in containers if it["name"] in (ENGINE, KSERVE_ENGINE)), containers[0])


def _pod_of(service: Object) -> Object:
    pod: Object = service["spec"].get("predictor") or service["spec"]["template"]["spec"]
    return pod


def _pod_count(service: Object) -> int:
    return int(service["spec"].get("replicas", _pod_of(service).get("minReplicas", 1)))


def _has_our_downloader(settings: Settings) -> bool:
    """Not if its image is unknown, or if the operator has given KServe a downloader."""
    theirs = settings.predictor_overrides.get("initContainers") or ()
    replaced = any(each.get("name") == IN_KSERVE[DOWNLOADER] and "image" in each for each in theirs)
    return settings.slim_image is not None and not replaced


def _strategy(replicas: int, *, unavailable: int) -> Object:
    """Never a pod more than asked for, which would need spare GPUs."""
    if replicas == 1:
        return {"type": "Recreate"}
    bounds = {"maxSurge": 0, "maxUnavailable": unavailable}
    return {"type": "RollingUpdate", "rollingUpdate": bounds}


def _spread(replicas: int, metadata: Object) -> Object:
    over_nodes = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": _selector(metadata),
    }
    return {"topologySpreadConstraints": [over_nodes]} if replicas > 1 else {}


def _selector(metadata: Object) -> Object:
    return {"matchLabels": {SERVICE: metadata["name"]}}


def _mark_revision(metadata: Object, pod: Object) -> None:
    rendered = json.dumps(pod, sort_keys=True, default=str).encode()
    metadata["annotations"][REVISION] = hashlib.sha256(rendered).hexdigest()[:10]
