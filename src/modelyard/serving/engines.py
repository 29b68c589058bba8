"""The programs that serve an artifact, the predictor and vLLM: their commands and last words."""

import math
import re
import shutil
import sys
from pathlib import Path

from modelyard.errors import BlockedError, PermanentError
from modelyard.gpus import Gpu, find_gpus
from modelyard.schemas.service import ENGINE_NAMES, Engine
from modelyard.serving import ServiceSpec
from modelyard.serving.placement import Placement
from modelyard.settings import Settings

OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}

_SAMPLES_AT_ONCE = 256  # vLLM's default of up to 1,024 needs more than the runtime's share
_GET_VLLM = "Install vLLM with `pip install '.[vllm]'` in modelyard's folder."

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


def choose_engine(settings: Settings) -> tuple[Engine, list[Gpu]]:
    """What serves on this machine, and on which GPUs. With none, it is the CPU. Blocks."""
    gpus = [] if settings.serving_device == "cpu" else find_gpus()
    if settings.serving_device == "cuda" and not gpus:
        message = "serving_device is cuda, but nvidia-smi finds no GPU. Install NVIDIA's driver."
        raise BlockedError("no_gpu", message)
    if settings.engine == "auto":
        return "vllm" if gpus and find_vllm() else "predictor", gpus
    if settings.engine == "vllm" and find_vllm() is None:
        message = f"The engine is vllm, but no vllm command is on PATH. {_GET_VLLM}"
        raise BlockedError("no_vllm", message)
    return settings.engine, gpus


def describe_engine(settings: Settings) -> str:
    """Which engine and device will serve, for a person. Blocks."""
    if settings.serving == "kserve":
        each = f"{settings.gpu_resource} of {settings.gpu_memory / 1e9:,.0f} GB each"
        return f"Models are served by vLLM in pods, sized for {each}. The nodes were not looked at."
    engine, gpus = choose_engine(settings)
    named = [f"{gpu.device} ({gpu.name}, {gpu.memory / 1e9:,.0f} GB)" for gpu in gpus]
    why = "serving_device says so" if settings.serving_device == "cpu" else "no GPU was found"
    where = " and ".join(named) or f"the CPU, since {why}"
    said = f"Models are served by {ENGINE_NAMES[engine]} on {where}."
    if gpus and engine == "predictor" and settings.engine == "auto":
        return f"{said} vLLM is made for GPUs, and is not installed. {_GET_VLLM}"
    return said


def find_vllm() -> str | None:
    return shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)


def model_arguments(spec: ServiceSpec) -> list[str]:
    """The flags that the predictor and vLLM share."""
    name, tokens = spec.id.submission_id, str(spec.max_model_len)
    return ["--served-model-name", name, "--max-model-len", tokens]


def local_command(
    spec: ServiceSpec, folder: Path, port: int, placement: Placement, settings: Settings
) -> list[str]:
    shared = [str(folder), *model_arguments(spec), "--host", "127.0.0.1", "--port", str(port)]
    gpu = placement.gpu
    if placement.engine == "predictor":
        device = ["cuda", "--memory-bytes", str(placement.bytes)] if gpu else ["cpu"]
        module = "modelyard.services.predictor"
        return [sys.executable, "-P", "-m", module, *shared, "--device", *device]
    command = [find_vllm() or "vllm", "serve", *shared, "--generation-config", "vllm"]
    command += ["--kv-cache-memory-bytes", str(placement.cache_bytes)]
    command += ["--max-num-seqs", str(_SAMPLES_AT_ONCE)]
    if gpu is not None:
        # Even with a cache of a given size, vLLM starts only if this share of the GPU is free.
        # It looks once its CUDA context exists, so the runtime's bytes are left out.
        share = math.ceil((spec.artifact.bytes + placement.cache_bytes) / gpu.memory * 1000) / 1000
        command += ["--gpu-memory-utilization", str(share)]
    return [*command, *settings.vllm_arguments]


def local_variables(placement: Placement) -> dict[str, str]:
    return OFFLINE | {
        "CUDA_VISIBLE_DEVICES": placement.gpu.uuid if placement.gpu else "",
        "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket to the internet to learn its address
    }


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


def load_failure(cause: str) -> PermanentError:
    if _NO_ROOM.search(cause):
        return PermanentError(
            "out_of_memory",
            f"The inference service has too little memory: {cause} Resubmit as w4a16 or with "
            "fewer max_input_tokens. On a cluster, have the operator check gpu_memory.",
        )
    cure = " Resubmit with the scheme fp8." if "Int8 not supported" in cause else ""
    return PermanentError("load_failed", f"The inference service could not start: {cause}{cure}")
