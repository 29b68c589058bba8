"""Renders the InferenceService that runs vLLM on an artifact."""

import math
import re
from importlib.metadata import version
from typing import Any

from modelyard.errors import PermanentError
from modelyard.serving import ServiceSpec
from modelyard.serving.engines import (
    ANY_NAME_VARIABLE,
    OFFLINE,
    VLLM_FLAGS,
    model_arguments,
    vllm_adapter_flags,
    vllm_adapter_variables,
    vllm_tower_flags,
)
from modelyard.serving.kubernetes.naming import metadata_of
from modelyard.serving.placement import (
    RUNTIME_BYTES,
    USABLE_SHARE,
    context_within,
    slot_bytes,
    slots_within,
    useful_cache_bytes,
)
from modelyard.settings import PREFIX, Settings
from modelyard.state.artifacts import digest_of

CONTAINER = "kserve-container"
LOADER = "adapter-loader"
"""The sidecar. The chart gives it its image and its S3 keys through `predictor_overrides`."""

_PORT = 8080
_PORT_BEHIND_LOADER = 8079
_MODEL_PATH = "/mnt/models"
_ADAPTERS_PATH = "/mnt/adapters"
_GIB = 2**30
_CPU_CACHE_BYTES = 2 * _GIB  # what a pod with no GPU can spare of the memory that it requests
_POWERS_OF_TWO = tuple(2**power for power in range(16))
_PARALLELISM = re.compile(r"--\w+.parallel.size|-[tp]p\b")
_CONTEXT = re.compile(r"--max.model.len[ =](\S+)")
_PROBE_SECONDS = 5


def render(spec: ServiceSpec, settings: Settings, installation: str) -> dict[str, Any]:
    metadata = metadata_of(spec.id, settings.kube_namespace, installation)
    metadata["labels"]["networking.kserve.io/visibility"] = "cluster-local"  # vLLM asks no key
    metadata["annotations"]["serving.kserve.io/deploymentMode"] = "Standard"
    replicas = _replicas(spec, settings)
    containers = [_merged(_container(spec, settings), settings.container_overrides)]
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]
    predictor = {
        "minReplicas": replicas,
        "maxReplicas": replicas,
        "deploymentStrategy": {"type": "Recreate"},  # a rolling update would need spare GPUs
        "serviceAccountName": settings.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "nodeSelector": settings.node_selector or None,
        "tolerations": list(settings.tolerations) or None,
        "containers": containers,
        "volumes": volumes,
    }
    if spec.adapter_rank:
        containers.append(_loader(spec, settings, installation))
        volumes.append({"name": "adapters", "emptyDir": {}})
    predictor = _merged(predictor, settings.predictor_overrides)
    if spec.adapter_rank:
        _require_names_checked(predictor)
    elif "containers" in predictor:
        predictor["containers"] = [c for c in predictor["containers"] if c.get("name") != LOADER]
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": metadata,
        "spec": {"predictor": predictor},
    }


def gpu_counts(spec: ServiceSpec, settings: Settings) -> dict[str, int]:
    """The GPUs that all of the service's pods hold together."""
    product = settings.node_selector.get("nvidia.com/gpu.product")
    count = _gpus(spec, settings) * _replicas(spec, settings)
    return {settings.gpu_name or product or settings.gpu_resource: count} if count else {}


def devices_of(service: dict[str, Any], gpu_resource: str) -> int:
    """The GPUs of an InferenceService as it was applied, or its pods if they have none."""
    predictor = service["spec"]["predictor"]
    limits = (each.get("resources", {}).get("limits", {}) for each in predictor["containers"])
    gpus = sum(int(each.get(gpu_resource, 0)) for each in limits)
    return max(gpus, 1) * int(predictor.get("minReplicas", 1))


def context_of(service: dict[str, Any]) -> int | None:
    """As it was applied, whatever the settings are now. None if the operator gave no number."""
    containers = service["spec"]["predictor"]["containers"]
    words = (word for it in containers if it["name"] == CONTAINER for word in it.get("args", ()))
    given = _CONTEXT.findall(" ".join(words))
    return int(given[-1]) if given and given[-1].isdecimal() else None


def _replicas(spec: ServiceSpec, settings: Settings) -> int:
    return 1 if spec.id.is_profiler else settings.service_replicas


def _gpus(spec: ServiceSpec, settings: Settings) -> int:
    """The fewest that hold the model, among the numbers that vLLM can split it over."""
    known = spec.model.tensor_parallel_sizes
    splits = f"its attention heads and {spec.artifact.scheme} weights split only over"
    if (fixed := settings.gpus_per_replica) is not None:
        split_by_hand = any(_PARALLELISM.match(word) for word in settings.vllm_arguments)
        if fixed and known and fixed not in known and not split_by_hand:
            raise PermanentError(
                "cannot_split",
                f"gpus_per_replica is {fixed}, but {splits} {', '.join(map(str, known))} GPUs. "
                "Have the operator unset it, or resubmit with another scheme.",
            )
        return fixed
    shared = _least_bytes(spec)
    least = math.ceil(shared / _bytes_of_a_gpu(settings))
    gpus = next((size for size in known or _POWERS_OF_TWO if size >= least), None)
    if gpus is not None and gpus <= settings.max_gpus_per_replica:
        return gpus
    limit = f"the limit is {settings.max_gpus_per_replica}"
    if known and gpus is None:
        limit = f"{splits} {', '.join(map(str, known))}"
    raise PermanentError(
        "model_too_large",
        f"The weights and KV cache take {shared / 1e9:,.0f} GB, which needs {gpus or least} GPUs "
        f"of {settings.gpu_memory / 1e9:,.0f} GB, and {limit}. Resubmit as w4a16, or with fewer "
        "max_input_tokens.",
    )


def _least_bytes(spec: ServiceSpec) -> int:
    return spec.artifact.bytes + useful_cache_bytes(spec) + slot_bytes(spec)


def _bytes_of_a_gpu(settings: Settings) -> float:
    return settings.gpu_memory * USABLE_SHARE - RUNTIME_BYTES


def _container(spec: ServiceSpec, settings: Settings) -> dict[str, Any]:
    gpus = _gpus(spec, settings)
    # Longer than the deployer waits, so that a slow load is reported and not restarted.
    load_probes = math.ceil(settings.deploy_timeout_seconds / _PROBE_SECONDS) + 12
    variables = {
        "STORAGE_URI": spec.artifact.uri.rstrip("/") + "/",  # KServe takes it as a raw prefix
        **OFFLINE,
    }
    listening = ["--port", str(_PORT)]
    mounts: list[dict[str, Any]] = [{"name": "shm", "mountPath": "/dev/shm"}]
    if spec.adapter_rank:  # the port below, and so the probes and the Service, lead to the loader
        variables |= vllm_adapter_variables(_ADAPTERS_PATH)
        listening = ["--host", "127.0.0.1", "--port", str(_PORT_BEHIND_LOADER)]
        mounts.append({"name": "adapters", "mountPath": _ADAPTERS_PATH, "readOnly": True})
    # Each GPU holds a whole copy of one of an adapter's two matrices.
    spare = _bytes_of_a_gpu(settings) - _least_bytes(spec) / max(gpus, 1)
    slots = slots_within(spec, spare)
    cache = gpus * (_bytes_of_a_gpu(settings) - slots * slot_bytes(spec)) - spec.artifact.bytes
    return {
        "name": CONTAINER,
        "image": settings.vllm_image,
        "command": ["vllm", "serve"],
        "args": [
            _MODEL_PATH,
            *model_arguments(spec, context_within(spec, cache if gpus else _CPU_CACHE_BYTES)),
            *listening,
            *VLLM_FLAGS,
            *("--tensor-parallel-size", str(max(gpus, 1))),
            *vllm_tower_flags(spec),
            *vllm_adapter_flags(spec, slots),
            *settings.vllm_arguments,
        ],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "ports": [{"containerPort": _PORT, "protocol": "TCP"}],
        "resources": _resources(spec, gpus, settings.gpu_resource),
        "startupProbe": _probe(failures=load_probes),
        "readinessProbe": _probe(failures=6),
        "livenessProbe": _probe(failures=24),
        "securityContext": {"allowPrivilegeEscalation": False},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }


def _loader(spec: ServiceSpec, settings: Settings, installation: str) -> dict[str, Any]:
    told = ("serving", "s3_bucket", "s3_prefix", "s3_endpoint", "s3_region", "repair_seconds")
    values = {PREFIX + name.upper(): getattr(settings, name) for name in told}
    return {
        "name": LOADER,
        "image": f"modelyard:{version('modelyard')}",
        "command": ["python", "-m", "modelyard.serving.kubernetes.adapter_loader"],
        "args": [
            *("--installation", installation),
            *("--base-digest", digest_of(spec.artifact.key)),
            *("--base-path", _MODEL_PATH),
            *("--served-model-name", spec.served_name),
            *("--folder", _ADAPTERS_PATH),
            *("--port", str(_PORT)),
            *("--engine-port", str(_PORT_BEHIND_LOADER)),
        ],
        "env": [{"name": name, "value": str(value)} for name, value in values.items() if value],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "adapters", "mountPath": _ADAPTERS_PATH}],
    }


def _require_names_checked(predictor: dict[str, Any]) -> None:
    variables = (each for container in predictor["containers"] for each in container.get("env", ()))
    if any(each["name"] == ANY_NAME_VARIABLE for each in variables):
        raise PermanentError(
            "bad_settings",
            f"With {ANY_NAME_VARIABLE}, the base would answer in an adapter's name. Have the "
            'operator take it out of the overrides, or resubmit with adapter = "merge".',
        )


def _probe(*, failures: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": "/health", "port": _PORT},
        "periodSeconds": _PROBE_SECONDS,
        "timeoutSeconds": _PROBE_SECONDS,
        "failureThreshold": failures,
    }


def _resources(spec: ServiceSpec, gpus: int, gpu_resource: str) -> dict[str, dict[str, str]]:
    """Every limit is named, because KServe fills in 1 CPU and 2 Gi for any that is not."""
    workers = max(gpus, 1)
    weights = math.ceil(spec.artifact.bytes / _GIB)
    memory = 4 + 4 * workers
    held = {gpu_resource: str(gpus)} if gpus else {}
    requests = {"cpu": str(1 + workers), "memory": f"{memory}Gi"}
    # The weights pass through memory as they load, and stay on the node's disk.
    limits = {"cpu": str(4 + 4 * workers), "memory": f"{memory + weights}Gi"}
    return {
        "requests": requests | {"ephemeral-storage": f"{weights + 1}Gi"} | held,
        "limits": limits | held,
    }


def _merged(ours: Any, theirs: Any) -> Any:
    """Maps merge, as do lists of named things. Null removes a field, and all else replaces it."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in both.items() if value is not None}
    if _is_named(ours) and _is_named(theirs):
        by_name: dict[str, Any] = {}
        for each in (*ours, *theirs):  # the chart and the operator may both name the loader
            by_name[each["name"]] = _merged(by_name.get(each["name"]), each)
        return list(by_name.values())
    return theirs


def _is_named(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(e, dict) and "name" in e for e in value)
