"""Decides which of this machine's GPUs a service gets, and how many bytes of it. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from modelyard.errors import PermanentError
from modelyard.serving import NoRoomError, ServiceSpec
from modelyard.system.gpus import Gpu

RUNTIME_BYTES = 2 * 2**30  # CUDA's context, graphs and activations
USABLE_SHARE = 0.9  # of a GPU's memory, by vLLM's default

_CACHED_TOKENS = 32_768
_SAMPLED_TOKENS = 2048  # for the samples of the one request that must always fit


class Placement(BaseModel, frozen=True):
    engine: str
    gpu: Gpu | None
    """None is the CPU."""
    weight_bytes: int
    cache_bytes: int

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + RUNTIME_BYTES

    @property
    def device(self) -> str:
        return self.gpu.device if self.gpu else "cpu"


@dataclass(frozen=True)
class Tenant:
    """A service that runs, or is starting."""

    placement: Placement
    ready: bool

    @property
    def untaken_bytes(self) -> int:
        """What is promised to it, and may still show as free."""
        if not self.ready:
            return self.placement.bytes
        return self.placement.cache_bytes if self.placement.engine == "predictor" else 0


def useful_cache_bytes(spec: ServiceSpec) -> int:
    """A KV cache that serves many requests at once."""
    return _cache_bytes(spec, max(spec.max_model_len, _CACHED_TOKENS))


def place(
    spec: ServiceSpec, engine: str, gpus: Sequence[Gpu], tenants: Sequence[Tenant]
) -> Placement:
    """On the GPU with most room, or if there are no `gpus`, on the CPU.

    Raises NoRoomError if the service has to wait, and PermanentError if no GPU could ever hold it.
    """
    stored = spec.artifact.bytes
    least_cache = _cache_bytes(spec, spec.max_model_len + _SAMPLED_TOKENS)
    cache = max(least_cache, useful_cache_bytes(spec))
    if not gpus:
        return Placement(engine=engine, gpu=None, weight_bytes=stored, cache_bytes=cache)
    least = stored + least_cache + RUNTIME_BYTES
    needs = (
        f"It needs {_gb(least)} of GPU memory ({_gb(stored)} of weights, {_gb(least_cache)} of "
        f"KV cache and {_gb(RUNTIME_BYTES)} to run)"
    )
    if not (large := [gpu for gpu in gpus if gpu.memory >= least]):
        gpu = max(gpus, key=lambda gpu: gpu.memory)
        raise PermanentError(
            "model_too_large",
            f"{needs}, and {gpu.device} ({gpu.name}) has {_gb(gpu.memory)}. Resubmit as w4a16 or "
            'with fewer max_input_tokens, or have the operator set serving_device = "cpu".',
        )
    gpu = _roomiest(large, tenants, least, needs)
    # Only what a service must have may come out of the share that is left for the judge.
    spare = _room(gpu, tenants) - _kept_back(gpu) - RUNTIME_BYTES
    wide = max(stored, 2 * spec.model.num_parameters)  # the predictor is fastest on 16 bits
    weights = wide if engine == "predictor" and wide + cache <= spare else stored
    cache = max(least_cache, min(cache, spare - weights))
    return Placement(engine=engine, gpu=gpu, weight_bytes=weights, cache_bytes=cache)


def place_twin(live: Placement, gpus: Sequence[Gpu], tenants: Sequence[Tenant]) -> Placement:
    """A profiling replica gets just what the live service has, or it would measure another."""
    if live.gpu is None:
        return live
    if not (alike := [gpu for gpu in gpus if gpu.name == live.gpu.name]):
        raise NoRoomError(f"No {live.gpu.name} is left to serve on.")
    least = live.bytes + _kept_back(live.gpu)
    gpu = _roomiest(
        alike, tenants, least, f"It needs {_gb(least)}, with what is kept for the judge"
    )
    return live.model_copy(update={"gpu": gpu})


def _roomiest(gpus: Sequence[Gpu], tenants: Sequence[Tenant], least: int, needs: str) -> Gpu:
    gpu = max(gpus, key=lambda gpu: _room(gpu, tenants))
    if (room := _room(gpu, tenants)) >= least:
        return gpu
    held = sum(tenant.placement.bytes for tenant in _on(gpu, tenants))
    holders = f"Other models hold {_gb(held)}" if held else "Other programs hold the rest"
    # In whole GB, or each small change of the figure would be news for the submission's log.
    raise NoRoomError(
        f"{needs}, and {gpu.device} has {room // 10**9} GB of its {_gb(gpu.memory)} left. "
        f"{holders}."
    )


def _kept_back(gpu: Gpu) -> int:
    return round(gpu.memory * (1 - USABLE_SHARE))


def _room(gpu: Gpu, tenants: Sequence[Tenant]) -> int:
    own = _on(gpu, tenants)
    unpromised = gpu.memory - sum(tenant.placement.bytes for tenant in own)
    return max(0, min(unpromised, gpu.free - sum(tenant.untaken_bytes for tenant in own)))


def _on(gpu: Gpu, tenants: Iterable[Tenant]) -> list[Tenant]:
    return [t for t in tenants if t.placement.gpu and t.placement.gpu.uuid == gpu.uuid]


def _cache_bytes(spec: ServiceSpec, tokens: int) -> int:
    per_token = spec.model.kv_bytes_per_token
    return per_token * tokens if per_token else RUNTIME_BYTES


def _gb(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
