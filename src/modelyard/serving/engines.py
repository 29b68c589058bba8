"""The programs that serve an artifact, the predictor and vLLM: their commands and last words."""

import math
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from modelyard.errors import BlockedError, ModelyardError, PermanentError
from modelyard.schemas.service import engine_label
from modelyard.serving import ServiceSpec
from modelyard.serving.placement import Device, Placement
from modelyard.settings import Settings
from modelyard.system.gpus import Gpu, find_gpus

OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
ANY_NAME_VARIABLE = "VLLM_SKIP_MODEL_NAME_VALIDATION"
"""With it, vLLM's bare base would answer for an adapter that is not loaded."""
# No attached adapter changes the head. If vLLM is ready for one that does, then on a CPU it dies
# of scoring two prompts at once.
_ADAPTED_LAYERS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
VLLM_FLAGS = (
    *("--generation-config", "vllm"),
    # The predictor's grammar library. Given white space, a small model may write nothing else.
    *("--structured-outputs-config", '{"backend":"guidance","disable_any_whitespace":true}'),
)

_PREFIX_CACHE_MB = 512  # the predictor's default
_SAMPLES_AT_ONCE = 256  # vLLM's default of up to 1,024 needs more than the runtime's share

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LOG_LINE = re.compile(
    r"(?P<process>\(\w+ pid=\d+\) ?)?(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>[A-Z]+) [\d:. -]+\[[^]]*\] ?)?(?P<text>.*)"
)
_EXCEPTION = re.compile(r"(?!\s).*(?:Error|Exception):(?: |$)|[\w.]+(?:Error|Exception)$")
_NEXT_TOPIC = re.compile(r"Traceback |During handling |The above exception |\S+: \w+Warning: ")
_POINTS_ELSEWHERE = re.compile(r"See (?:root cause above|stack trace for root cause)")
_NO_ROOM = re.compile(
    r"CUDA out of memory|No available memory|KV cache is needed|Free memory on|does not fit"
    r"|less than requested memory"
)
_TOO_LONG = re.compile(r"KV cache is needed|max.model.len")


@dataclass(frozen=True)
class EngineKind:
    program: Callable[[], list[str] | None]
    """How the command begins, or None where it is not installed. That is what `doctor` checks."""
    flags: Callable[[ServiceSpec, Placement, Settings, Path], list[str]]
    """The path is the folder of adapters."""
    how_to_get: str = ""


def _predictor_flags(
    spec: ServiceSpec, placement: Placement, settings: Settings, adapters: Path
) -> list[str]:
    flags = predictor_adapter_flags(spec, str(adapters))
    if placement.gpu:
        return [*flags, "--device", "cuda", "--memory-bytes", str(placement.bytes)]
    # Not --memory-bytes, under which an estimate that is a little short would fail the model.
    if placement.weight_bytes < 2 * spec.model.num_parameters:
        flags += ["--weights", "stored"]
    if settings.serving_memory:
        megabytes = min(_PREFIX_CACHE_MB, math.ceil(placement.cache_bytes / 2 / 2**20))
        flags += ["--prefix-cache-mb", str(megabytes)]
    return [*flags, "--device", "cpu"]


def _vllm_flags(spec: ServiceSpec, placement: Placement, settings: Settings, _: Path) -> list[str]:
    flags = [*VLLM_FLAGS, "--kv-cache-memory-bytes", str(placement.cache_bytes)]
    flags += ["--max-num-seqs", str(_SAMPLES_AT_ONCE)]
    flags += [*vllm_tower_flags(spec), *vllm_adapter_flags(spec, placement.adapter_slots)]
    if gpu := placement.gpu:
        # Even with a cache of a given size, vLLM starts only if this share of the GPU is free.
        # It looks once its CUDA context exists, so the runtime's bytes are left out.
        asked = spec.artifact.bytes + placement.cache_bytes + placement.adapter_bytes
        share = math.ceil(asked / gpu.memory * 1000) / 1000
        flags += ["--gpu-memory-utilization", str(share)]
    return [*flags, *settings.vllm_arguments]


def predictor_adapter_flags(spec: ServiceSpec, folder: str) -> list[str]:
    rank = spec.adapter_rank
    return ["--adapters", folder, "--max-lora-rank", str(rank)] if rank else []


def vllm_tower_flags(spec: ServiceSpec) -> list[str]:
    """Without it, vLLM loads the vision tower too, and fails for want of its image processor."""
    return ["--language-model-only"] if spec.model.has_tower else []


def vllm_adapter_flags(spec: ServiceSpec, slots: int) -> list[str]:
    if not spec.adapter_rank:
        return []
    sizes = ["--max-lora-rank", str(spec.adapter_rank), "--max-loras", str(slots)]
    return ["--lora-target-modules", *_ADAPTED_LAYERS, "--enable-lora", *sizes]


def vllm_adapter_variables(folder: str) -> dict[str, str]:
    """With these, vLLM looks in the folder for any name that it does not know."""
    return {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_LORA_RESOLVER_CACHE_DIR": folder}


ENGINES = {
    "predictor": EngineKind(
        lambda: [sys.executable, "-P", "-m", "modelyard.services.predictor"], _predictor_flags
    ),
    "vllm": EngineKind(
        lambda: [program, "serve"] if (program := find_vllm()) else None,
        _vllm_flags,
        "Install vLLM with `pip install '.[vllm]'` in modelyard's folder.",
    ),
}


def choose_engine(settings: Settings) -> tuple[str, list[Gpu]]:
    """What serves on this machine, and on which GPUs. With none, it is the CPU. Blocks."""
    gpus = [] if settings.serving_device == "cpu" else find_gpus()
    if settings.serving_device == "cuda" and not gpus:
        message = "serving_device is cuda, but nvidia-smi finds no GPU. Install NVIDIA's driver."
        raise BlockedError("no_gpu", message)
    if (engine := settings.engine) == "auto":
        return "vllm" if gpus and find_vllm() else "predictor", gpus
    if ENGINES[engine].program() is None:
        message = f"The engine is {engine}, which is not on PATH. {ENGINES[engine].how_to_get}"
        raise BlockedError(f"no_{engine}", message)
    return engine, gpus


def serving_engine(settings: Settings) -> tuple[str, bool]:
    """What serves, in pods or on this machine, and whether on a GPU. Blocks only for the latter."""
    if not settings.on_cluster:
        engine, gpus = choose_engine(settings)
        return engine, bool(gpus)
    return pod_engine(settings)


def pod_engine(settings: Settings) -> tuple[str, bool]:
    on_gpu = settings.gpus_per_replica != 0
    if settings.serving != "deployment":
        return "vllm", on_gpu
    on_gpu &= settings.serving_device != "cpu"
    if settings.engine == "predictor":  # which gets a GPU only if one is asked for
        on_gpu &= settings.serving_device == "cuda" or bool(settings.gpus_per_replica)
        return "predictor", on_gpu
    return "vllm" if on_gpu or settings.engine == "vllm" else "predictor", on_gpu


def find_devices(settings: Settings) -> tuple[str, list[Device]]:
    """The engine, and the devices that it may serve on, with what is free on them now. Blocks."""
    engine, gpus = choose_engine(settings)
    if gpus:
        return engine, [Device.of(gpu, settings.serving_memory) for gpu in gpus]
    host = psutil.virtual_memory()
    return engine, [Device(None, host.total, host.available, settings.serving_memory)]


def describe_engine(settings: Settings) -> str:
    """Which engine and device will serve on this machine, for a person. Blocks."""
    engine, gpus = choose_engine(settings)
    named = [f"{gpu.device} ({gpu.name}, {gpu.memory / 1e9:,.0f} GB)" for gpu in gpus]
    why = "serving_device says so" if settings.serving_device == "cpu" else "no GPU was found"
    where = " and ".join(named) or f"the CPU, since {why}"
    said = f"Models are served by {engine_label(engine)} on {where}."
    if gpus and engine == "predictor" and settings.engine == "auto":
        return f"{said} vLLM is made for GPUs, and is not installed. {ENGINES['vllm'].how_to_get}"
    return said


def find_vllm() -> str | None:
    return shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)


def model_arguments(spec: ServiceSpec, context: int) -> list[str]:
    """The flags that every engine takes."""
    return ["--served-model-name", spec.served_name, "--max-model-len", str(context)]


def local_command(
    spec: ServiceSpec,
    folder: Path,
    port: int,
    placement: Placement,
    settings: Settings,
    adapters: Path,
) -> list[str]:
    kind = ENGINES[placement.engine]
    model = model_arguments(spec, placement.context or spec.max_model_len)
    shared = [str(folder), *model, "--host", "127.0.0.1", "--port", str(port)]
    return [*(kind.program() or ()), *shared, *kind.flags(spec, placement, settings, adapters)]


def local_variables(placement: Placement, adapters: Path) -> dict[str, str]:
    variables = OFFLINE | {
        "CUDA_VISIBLE_DEVICES": placement.gpu.uuid if placement.gpu else "",
        "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket to the internet to learn its address
    }
    if placement.adapter_slots and placement.engine == "vllm":
        variables |= vllm_adapter_variables(str(adapters))
    return variables


def log_lines(log: str) -> list[str]:
    return [line.rstrip() for line in _COLOUR.sub("", log).splitlines()]


def root_cause(log: str) -> str:
    """The whole message of the error that ended a server. vLLM's last only points to an earlier."""
    messages: list[list[str]] = []
    last, writer = "", None
    for line in map(_LOG_LINE.match, log_lines(log)):
        assert line is not None
        text, source = line["text"], (line["process"], line["level"])
        last = text.strip() or last
        if line["level"] in ("DEBUG", "INFO", "WARNING") or _NEXT_TOPIC.match(text):
            writer = None if writer and writer[0] == line["process"] else writer
        elif _EXCEPTION.match(text):
            messages.append([text])
            writer = source
        elif source == writer:
            messages[-1].append(text)
    causes = (" ".join(" ".join(message).split()) for message in reversed(messages))
    return next((cause for cause in causes if not _POINTS_ELSEWHERE.search(cause)), last)[:1500]


def blames_the_context(failure: ModelyardError) -> bool:
    """Whether the engine might start with a shorter one."""
    return isinstance(failure, PermanentError) and _TOO_LONG.search(failure.message) is not None


def load_failure(cause: str) -> PermanentError:
    if _NO_ROOM.search(cause):
        return PermanentError(
            "out_of_memory",
            f"The inference service has too little memory: {cause} Resubmit as w4a16 or with "
            "fewer max_input_tokens. On a cluster, have the operator check gpu_memory.",
        )
    cure = " Resubmit with the scheme fp8." if "Int8 not supported" in cause else ""
    return PermanentError("load_failed", f"The inference service could not start: {cause}{cure}")
