"""This machine's NVIDIA GPUs, as nvidia-smi tells of them. Nothing here imports torch."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from modelyard.errors import BlockedError

_FIELDS = "index,uuid,memory.total,memory.free,compute_cap,name"
_ON_THE_CPU = 'To serve on the CPU, set serving_device = "cpu".'


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory: int
    free: int
    compute_capability: float

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


def has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    driver = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()
    return driver and not hidden and shutil.which("nvidia-smi") is not None


def find_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves, with the memory that is free now. Blocks.

    A GPU that cannot be read is an error, since passing it over would send models to the CPU.
    """
    if not has_gpu():
        return []
    query = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
        gpus = [_gpu(line) for line in output.stdout.splitlines()]
    except (subprocess.SubprocessError, ValueError) as error:
        said = " ".join(str(getattr(error, "stdout", None) or error).split())
        message = f"nvidia-smi cannot read the GPUs ({said}). Repair the driver. {_ON_THE_CPU}"
        raise BlockedError("no_gpu", message) from error
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    return [_named(name.strip(), gpus) for name in visible.split(",") if name.strip()]


def _gpu(line: str) -> Gpu:
    index, uuid, total, free, capability, name = (part.strip() for part in line.split(",", 5))
    if total == "[N/A]":  # a GPU that has no memory of its own uses the machine's
        machine = psutil.virtual_memory()
        return Gpu(int(index), uuid, name, machine.total, machine.available, float(capability))
    return Gpu(int(index), uuid, name, int(total) * 2**20, int(free) * 2**20, float(capability))


def _named(name: str, gpus: list[Gpu]) -> Gpu:
    for gpu in gpus:
        if name == str(gpu.index) or gpu.uuid.startswith(name):
            return gpu
    raise BlockedError(
        "no_gpu",
        f"CUDA_VISIBLE_DEVICES names {name}, which is no whole GPU that nvidia-smi lists. "
        f"Name GPUs by index or UUID. {_ON_THE_CPU}",
    )
