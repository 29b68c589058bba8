"""Decides which of this machine's devices a service gets, and how many bytes of it. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from modelyard.errors import PermanentError
from modelyard.schemas.service import ServiceId
from modelyard.serving import NoRoomError, ServiceSpec
from modelyard.system.gpus import Gpu

RUNTIME_BYTES = 2 * 2**30  # CUDA's context, graphs and activations
USABLE_SHARE = 0.9  # of a GPU's memory, by vLLM's default
ADAPTER_SLOTS = 8  # different adapters in one batch

_CPU_RUNTIME_BYTES = {"predictor": 400 * 2**20, "vllm": 3 * 2**29}  # Python, torch, a step's work
_BFLOAT16 = 8.0  # the compute capability below which the predictor works in float32, as on a CPU
_CACHED_TOKENS = 32_768
_SAMPLED_TOKENS = 2048  # for the samples of the one request that must always fit


class Placement(BaseModel, frozen=True):
    engine: str
    gpu: Gpu | None
    """None is the CPU."""
    weight_bytes: int
    cache_bytes: int
    adapter_slots: int = 0
    adapter_bytes: int = 0
    """Of all the slots."""
    context: int = 0

    @property
    def bytes(self) -> int:
        runtime = RUNTIME_BYTES if self.gpu else _CPU_RUNTIME_BYTES[self.engine]
        return self.weight_bytes + self.cache_bytes + self.adapter_bytes + runtime

    @property
    def device(self) -> str:
        return self.gpu.device if self.gpu else "cpu"


@dataclass(frozen=True)
class Tenant:
    """A service that runs, is starting, or has died and is to be restored."""

    id: ServiceId
    placement: Placement
    ready: bool

    @property
    def untaken_bytes(self) -> int:
        """What is promised to it, and may still show as free."""
        placed = self.placement
        if not self.ready:
            return placed.bytes
        return placed.cache_bytes + placed.adapter_bytes if placed.engine == "predictor" else 0


@dataclass(frozen=True)
class Device:
    """A GPU or the CPU, with its memory in bytes and the services on it."""

    gpu: Gpu | None
    memory: int
    free: int
    limit: int | None = None
    """The setting `serving_memory`."""
    tenants: Sequence[Tenant] = ()

    @classmethod
    def of(cls, gpu: Gpu, limit: int | None = None) -> "Device":
        return cls(gpu, gpu.memory, gpu.free, limit)

    def with_its(self, tenants: Sequence[Tenant]) -> "Device":
        return replace(self, tenants=[t for t in tenants if _same(t.placement.gpu, self.gpu)])

    @property
    def name(self) -> str:
        return self.gpu.device if self.gpu else "the CPU"

    @property
    def size(self) -> int:
        return min(self.memory, self.limit or self.memory)

    @property
    def held(self) -> int:
        return sum(tenant.placement.bytes for tenant in self.tenants)

    @property
    def kept_back(self) -> int:
        """For the judge and the quantizer."""
        return round(self.memory * (1 - USABLE_SHARE))

    def room(self, *, kept_back: int = 0) -> int:
        untaken = sum(tenant.untaken_bytes for tenant in self.tenants)
        real = min(self.memory - self.held, self.free - untaken) - kept_back
        return max(0, min(real, self.size - self.held))

    def emptied(self) -> "Device":
        """As it would be if every service on it slept."""
        taken = self.held - sum(tenant.untaken_bytes for tenant in self.tenants)
        return replace(self, free=self.free + taken, tenants=())


def useful_cache_bytes(spec: ServiceSpec) -> int:
    """A KV cache that serves many requests at once."""
    return _cache_bytes(spec, max(spec.max_model_len, _CACHED_TOKENS))


def context_within(spec: ServiceSpec, cache_bytes: float) -> int:
    """As much of the wanted context as a 16-bit cache holds, and never less than it must have."""
    per_token = spec.model.kv_bytes_per_token
    held = int(cache_bytes // per_token) - _SAMPLED_TOKENS if per_token else spec.wanted_context
    return max(spec.max_model_len, min(spec.wanted_context, held))


def slot_bytes(spec: ServiceSpec) -> int:
    """One 16-bit adapter of the service's rank on every linear layer."""
    # A rank costs the sum of the layers' sides. From 135M to 70B this is 1 to 2 times that.
    sides = 1.2 * math.pow(spec.model.num_parameters, 2 / 3)
    return round(2 * spec.adapter_rank * sides)


def slots_within(spec: ServiceSpec, spare: float) -> int:
    """How many adapters can be in one batch, if `spare` bytes are left beside the first."""
    if not spec.adapter_rank:
        return 0
    return min(ADAPTER_SLOTS, 1 + int(max(0, spare) // max(1, slot_bytes(spec))))


def place(spec: ServiceSpec, engine: str, devices: Sequence[Device], had: int = 0) -> Placement:
    """On the device with most room. To keep the context that it `had`, it takes what is kept back.

    Raises NoRoomError if the service has to wait, and PermanentError if none could ever hold it.
    """
    least = _sized(spec, engine, devices[0], spare=0)
    runtime = least.bytes - least.weight_bytes - least.cache_bytes
    needs = (
        f"It needs {_gb(least.bytes)} of {'GPU ' * bool(least.gpu)}memory "
        f"({_gb(least.weight_bytes)} of weights, {_gb(least.cache_bytes)} of KV cache and "
        f"{_gb(runtime)} to run)"
    )
    device = max(devices, key=lambda each: each.size)
    # With nothing of ours to crowd out, the engine itself knows better than an estimate.
    may_try = not (device.gpu or device.tenants) and least.bytes <= (device.limit or math.inf)
    if not may_try:
        if device.size < least.bytes:
            raise _too_large(needs, device)
        device = _roomiest(devices, least.bytes, needs)
    had = min(had, spec.wanted_context)
    if had <= spec.max_model_len or _sized(spec, engine, device, 0, had).bytes > device.room():
        had = 0
    spare = device.room(kept_back=device.kept_back) - _sized(spec, engine, device, 0, had).bytes
    return _sized(spec, engine, device, spare, had)


def place_twin(live: Placement, devices: Sequence[Device]) -> Placement:
    """A profiling replica gets just what the live service has, or it would measure another."""
    kind = live.gpu and live.gpu.name
    if not (alike := [each for each in devices if (each.gpu and each.gpu.name) == kind]):
        raise NoRoomError(f"No {kind or 'CPU'} is left to serve on.", ())
    kept_back = alike[0].kept_back if live.gpu else 0
    needs = f"It needs {_gb(live.bytes + kept_back)}"
    needs += ", with what is kept for the judge" * bool(kept_back)
    return live.model_copy(update={"gpu": _roomiest(alike, live.bytes, needs, kept_back).gpu})


def _sized(spec: ServiceSpec, engine: str, device: Device, spare: int, had: int = 0) -> Placement:
    """The least that the service must have, and of the `spare` bytes what is of use."""
    weights, slot = spec.artifact.bytes, slot_bytes(spec)
    gpu, is_predictor = device.gpu, engine == "predictor"
    width = 2 if is_predictor and not (gpu and gpu.compute_capability >= _BFLOAT16) else 1

    def cache_for(context: int) -> int:
        return _cache_bytes(spec, width * (context + _SAMPLED_TOKENS))

    least = _cache_bytes(spec, spec.max_model_len + _SAMPLED_TOKENS)
    cache = cache_for(had) if had else least
    more_cache = max(cache, useful_cache_bytes(spec), cache_for(spec.wanted_context)) - cache
    if as_it_goes := is_predictor and not gpu:  # so a context costs it nothing until it is used
        cache = 2 * least if spec.model.kv_bytes_per_token else _CPU_RUNTIME_BYTES[engine]
        slot, more_cache = 2 * slot, 0
    slots = slots_within(spec, spare / 2)
    spare -= max(0, slots - 1) * slot
    widening = max(0, 2 * spec.model.num_parameters - weights)
    if is_predictor and widening + more_cache <= spare:  # it is fastest on 16 bits
        weights, spare = weights + widening, spare - widening
    placed = Placement(
        engine=engine,
        gpu=gpu,
        weight_bytes=weights,
        cache_bytes=cache + max(0, min(more_cache, spare)),
        adapter_slots=slots,
        adapter_bytes=slots * slot,
    )
    unclaimed = max(0, min(device.size, device.free) - placed.bytes) if as_it_goes else 0
    context = context_within(spec, (placed.cache_bytes + unclaimed) / width)
    return placed.model_copy(update={"context": context})


def _too_large(needs: str, device: Device) -> PermanentError:
    if device.size < device.memory:
        has, cure = "serving_memory allows", "have the operator raise serving_memory"
    elif device.gpu:
        has = f"{device.name} ({device.gpu.name}) has"
        cure = 'have the operator set serving_device = "cpu"'
    else:
        has, cure = "this machine has", "use a larger machine"
    return PermanentError(
        "model_too_large",
        f"{needs}, and {has} {_gb(device.size)}. Resubmit as w4a16 or with fewer "
        f"max_input_tokens, or {cure}.",
    )


def _roomiest(devices: Sequence[Device], least: int, needs: str, kept_back: int = 0) -> Device:
    large = [each for each in devices if each.size >= least] or devices
    device = max(large, key=lambda each: each.room(kept_back=kept_back))
    if device.room(kept_back=kept_back) >= least:
        return device
    hopeful = (each for each in large if each.emptied().room(kept_back=kept_back) >= least)
    in_the_way = [tenant.id for each in hopeful for tenant in each.tenants]
    holders = "Other programs hold the rest"
    if device.held:
        holders = f"Other models hold {_gb(device.held)}"
    whose = "the serving_memory of" if device.size < device.memory else "its"
    # In whole GB, or each small change of the figure would be news for the submission's log.
    left = f"{device.room() // 10**9} GB of {whose} {_gb(device.size)} left"
    raise NoRoomError(f"{needs}, and {device.name} has {left}. {holders}.", in_the_way)


def _same(one: Gpu | None, other: Gpu | None) -> bool:
    return (one and one.uuid) == (other and other.uuid)


def _cache_bytes(spec: ServiceSpec, tokens: int) -> int:
    per_token = spec.model.kv_bytes_per_token
    return per_token * tokens if per_token else RUNTIME_BYTES


def _gb(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
