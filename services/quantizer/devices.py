"""Picks the device, and the kernel that quantizes on it."""

import ctypes
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Literal, Protocol

from modelyard.errors import BlockedError
from modelyard.services.quantizer.codes import Bits
from modelyard.services.quantizer.numpy_kernel import NumpyKernel
from modelyard.services.quantizer.schemes import Encoding

Device = Literal["auto", "cpu", "cuda"]

_DONE = {
    "merge": "merged the adapter",
    "round": "rounded the weights",
    "calibrate": "calibrated",
    "verify": "verified",
}


class Kernel(Protocol):
    """One thread's arithmetic and buffers."""

    block_elements: int
    """How many weights it is best given at once."""

    def input_buffer(self, nbytes: int) -> Bits:
        """Bytes to read weights into."""

    def encode(self, bits: Bits, dtype: str, encoding: Encoding) -> tuple[Bits, Bits]:
        """The code bytes and scales of these rows."""


def pick_device(device: Device, *, gains_from_gpu: bool) -> str:
    if (device == "cuda" or (device == "auto" and gains_from_gpu)) and _has_gpu():
        return "cuda"
    if device == "cuda":
        raise BlockedError(
            "no_gpu",
            "The device cuda was asked for, but torch finds no CUDA GPU. Install a driver and a "
            "CUDA build of torch, or use the device cpu or auto.",
        )
    return "cpu"


def working_on(device: str) -> AbstractAsyncContextManager[None]:
    if device == "cpu":
        return nullcontext()
    from modelyard.services.quantizer.gpu_memory import borrowed

    return borrowed()


def describe_devices(devices: dict[str, str]) -> str:
    """A manifest's `devices` as a sentence."""
    parts = (f"{done} on {devices[work]}" for work, done in _DONE.items() if work in devices)
    return f"{', '.join(parts).capitalize()}."


def make_kernel(device: str, *, needs_torch: bool) -> Kernel:
    if not needs_torch:
        return NumpyKernel()
    from modelyard.services.quantizer.torch_kernel import TorchKernel

    return TorchKernel(device)


def _has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # with no driver, there is no need to import torch and ask
    except OSError:
        return False
    from modelyard.services.quantizer.torch_kernel import has_gpu

    return has_gpu()
