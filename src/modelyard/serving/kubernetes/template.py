"""Renders the InferenceService that runs vLLM on an artifact."""

import math
import re
from typing import Any

from modelyard.errors import PermanentError
from modelyard.serving import ServiceSpec
from modelyard.serving.engines import OFFLINE, model_arguments
from modelyard.serving.kubernetes.naming import metadata_of
from modelyard.serving.placement import RUNTIME_BYTES, USABLE_SHARE, useful_cache_bytes
from modelyard.settings import Settings

CONTAINER = "kserve-container"

_PORT = 8080
_GIB = 2**30
_POWERS_OF_TWO = tuple(2**power for power in range(16))
_PARALLELISM = re.compile(r"--\w+.parallel.size|-[tp]p\b")
_PROBE_SECONDS = 5


def render(spec: ServiceSpec, settings: Settings, installation: str) -> dict[str, Any]:
    metadata = metadata_of(spec.id, settings.kube_namespace, installation)
    metadata["labels"]["networking.kserve.io/visibility"] = "cluster-local"  # vLLM asks no key
    metadata["annotations"]["serving.kserve.io/deploymentMode"] = "Standard"
    replicas = _replicas(spec, settings)
    predictor = {
        "minReplicas": replicas,
        "maxReplicas": replicas,
        "deploymentStrategy": {"type": "Recreate"},  # a rolling update would need spare GPUs
        "serviceAccountName": settings.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "nodeSelector": settings.node_selector or None,
        "tolerations": list(settings.tolerations) or None,
        "containers": [_merged(_container(spec, settings), settings.container_overrides)],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}],
    }
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": metadata,
        "spec": {"predictor": _merged(predictor, settings.predictor_overrides)},
    }


def gpu_counts(spec: ServiceSpec, settings: Settings) -> dict[str, int]:
    """The GPUs that all of the service's pods hold together."""
    product = settings.node_selector.get("nvidia.com/gpu.product")
    count = _gpus(spec, settings) * _replicas(spec, settings)
    return {settings.gpu_name or product or settings.gpu_resource: count} if count else {}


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
    shared = spec.artifact.bytes + useful_cache_bytes(spec)
    least = math.ceil(shared / (settings.gpu_memory * USABLE_SHARE - RUNTIME_BYTES))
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


def _container(spec: ServiceSpec, settings: Settings) -> dict[str, Any]:
    gpus = _gpus(spec, settings)
    # Longer than the deployer waits, so that a slow load is reported and not restarted.
    load_probes = math.ceil(settings.deploy_timeout_seconds / _PROBE_SECONDS) + 12
    variables = {
        "STORAGE_URI": spec.artifact.uri.rstrip("/") + "/",  # KServe takes it as a raw prefix
        **OFFLINE,
    }
    return {
        "name": CONTAINER,
        "image": settings.vllm_image,
        "command": ["vllm", "serve"],
        "args": [
            "/mnt/models",
            *model_arguments(spec),
            *("--port", str(_PORT)),
            *("--generation-config", "vllm"),
            *("--tensor-parallel-size", str(max(gpus, 1))),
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
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }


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
        by_name = ({each["name"]: each for each in side} for side in (ours, theirs))
        return list(_merged(*by_name).values())
    return theirs


def _is_named(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(e, dict) and "name" in e for e in value)
