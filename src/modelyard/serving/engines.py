"""The programs that serve an artifact, the predictor and vLLM: their commands and last words."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from modelyard.errors import BlockedError, PermanentError
from modelyard.gpus import has_gpu
from modelyard.serving import ServiceSpec

RUNTIME_BYTES = 2 * 2**30  # CUDA's context, graphs and activations
_SEQUENCES_AT_ONCE = 32

_VLLM_PREFIX = re.compile(r"\x1b\[[\d;]*m|\(\w+ pid=\d+\)|(?:ERROR|CRITICAL) [\d:. -]+\[[^]]*\]")
_EXCEPTION = re.compile(r"(?:Error|Exception): \S")
_POINTS_ELSEWHERE = re.compile(r"See (?:root cause above|stack trace for root cause)")
_GPU_FULL = re.compile(r"CUDA out of memory|No available memory|KV cache is needed|Free memory on")


def model_arguments(spec: ServiceSpec) -> list[str]:
    """The flags that the predictor and vLLM share."""
    name, tokens = spec.id.submission_id, str(spec.max_model_len)
    return ["--served-model-name", name, "--max-model-len", tokens]


def gpu_bytes(spec: ServiceSpec) -> int:
    """The GPU memory that the weights, a useful KV cache and the runtime need together."""
    per_token = spec.model.kv_bytes_per_token
    cache = per_token * spec.max_model_len * _SEQUENCES_AT_ONCE if per_token else RUNTIME_BYTES
    return spec.artifact.bytes + cache + RUNTIME_BYTES


def local_command(spec: ServiceSpec, folder: Path, port: int, engine: str) -> list[str]:
    shared = [str(folder), *model_arguments(spec), "--host", "127.0.0.1", "--port", str(port)]
    vllm, gpu = find_vllm(), first_gpu()
    if engine == "predictor" or (engine == "auto" and not (vllm and gpu)):
        return [sys.executable, "-P", "-m", "modelyard.services.predictor", *shared]
    if vllm is None:
        raise BlockedError(
            "no_vllm", "The engine is vllm, but no vllm command is on PATH. Install vLLM."
        )
    command = [vllm, "serve", *shared, "--generation-config", "vllm"]
    if gpu is not None:
        # Left alone, vLLM takes nearly the whole GPU, and no second model fits.
        command += ["--gpu-memory-utilization", f"{min(0.9, gpu_bytes(spec) / gpu[1]):.3f}"]
    return command


def find_vllm() -> str | None:
    return shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)


def first_gpu() -> tuple[str, int] | None:
    """The name and the bytes of memory of this machine's first GPU. Blocks."""
    if not has_gpu():
        return None
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
        name, _, mebibytes = output.stdout.splitlines()[0].rpartition(",")
        return name.strip(), int(mebibytes) * 2**20
    except (subprocess.SubprocessError, IndexError, ValueError):
        return None


def root_cause(log: str) -> str:
    """The line that says why a server ended. vLLM's last line only points to an earlier one."""
    lines = [plain for line in log.splitlines() if (plain := _VLLM_PREFIX.sub("", line).strip())]
    errors = [e for e in lines if _EXCEPTION.search(e) and not _POINTS_ELSEWHERE.search(e)]
    return (errors or lines or [""])[-1][:1000]


def load_failure(cause: str) -> PermanentError:
    if _GPU_FULL.search(cause):
        return PermanentError(
            "out_of_memory",
            f"The model does not fit its GPUs: {cause} Resubmit as w4a16 or with fewer "
            "max_input_tokens, or have the operator check gpu_memory.",
        )
    return PermanentError("load_failed", f"The inference service could not start: {cause}")
