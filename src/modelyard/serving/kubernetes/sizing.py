"""How many pods, GPUs and bytes a service gets, and the context that they hold. Pure."""

import math
import re
from dataclasses import dataclass

from modelyard.errors import PermanentError
from modelyard.serving import ServiceSpec
from modelyard.serving.engines import pod_engine
from modelyard.serving.placement import (
    RUNTIME_BYTES,
    USABLE_SHARE,
    context_within,
    slot_bytes,
    slots_within,
    useful_cache_bytes,
)
from modelyard.settings import Settings

_GIB = 2**30
_CPU_CACHE_BYTES = 2 * _GIB  # what a pod with no GPU can spare of its memory
_POWERS_OF_TWO = tuple(2**power for power in range(16))
_PARALLELISM = re.compile(r"--\w+.parallel.size|-[tp]p\b")


@dataclass(frozen=True)
class PodSize:
    engine: str
    gpus: int
    context: int
    adapter_slots: int
    resources: dict[str, dict[str, str]]
    """Every limit is named, because KServe fills in 1 CPU and 2 Gi for any that is not."""


def pod_size(spec: ServiceSpec, settings: Settings) -> PodSize:
    engine, gpus = pod_engine(settings)[0], _gpus(spec, settings)
    workers, weights = max(gpus, 1), math.ceil(spec.artifact.bytes / _GIB)
    # Each GPU holds a whole copy of one of an adapter's two matrices.
    slots = slots_within(spec, _bytes_of_a_gpu(settings) - _least_bytes(spec) / workers)
    cache = gpus * (_bytes_of_a_gpu(settings) - slots * slot_bytes(spec)) - spec.artifact.bytes
    requests = {"cpu": str(1 + workers), "memory": f"{4 + 4 * workers}Gi"}
    # The weights pass through memory as they load, and stay on the node's disk.
    limits = {"cpu": str(4 + 4 * workers), "memory": f"{4 + 4 * workers + weights}Gi"}
    if not gpus:
        cache = _CPU_CACHE_BYTES
    if not gpus and engine == "predictor":  # whose weights and cache are float32
        megabytes, cache = 1024 + math.ceil(4 * spec.model.num_parameters / 2**20), cache / 2
        requests = {"cpu": "500m", "memory": f"{megabytes}Mi"}
        limits["memory"] = f"{megabytes + 4096}Mi"
    held = {settings.gpu_resource: str(gpus)} if gpus else {}
    resources = {
        "requests": requests | {"ephemeral-storage": f"{weights + 1}Gi"} | held,
        "limits": limits | held,
    }
    return PodSize(engine, gpus, context_within(spec, cache), slots, resources)


def replicas_of(spec: ServiceSpec, settings: Settings) -> int:
    return 1 if spec.id.is_profiler else settings.service_replicas


def gpu_counts(spec: ServiceSpec, settings: Settings) -> dict[str, int]:
    """The GPUs that all of the service's pods hold together."""
    return named_gpus(_gpus(spec, settings) * replicas_of(spec, settings), settings)


def named_gpus(count: int, settings: Settings) -> dict[str, int]:
    product = settings.node_selector.get("nvidia.com/gpu.product")
    return {settings.gpu_name or product or settings.gpu_resource: count} if count else {}


def _gpus(spec: ServiceSpec, settings: Settings) -> int:
    """The fewest that hold the model, among the numbers that its engine can split it over."""
    engine, on_gpu = pod_engine(settings)
    if not on_gpu:
        return 0
    known = spec.model.tensor_parallel_sizes
    splits = f"its attention heads and {spec.artifact.scheme} weights split only over"
    if engine == "predictor":
        known, splits = (1,), "the predictor uses only"
    if (fixed := settings.gpus_per_replica) is not None:
        split_by_hand = any(_PARALLELISM.match(word) for word in settings.vllm_arguments)
        if known and fixed not in known and not split_by_hand:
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
