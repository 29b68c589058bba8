"""Picks the device, and the kernel that quantizes on it."""

import ctypes
from typing import Literal, Protocol

from modelyard.errors import BlockedError
from modelyard.services.quantizer.codes import Bits
from modelyard.services.quantizer.numpy_kernel import NumpyKernel
from modelyard.services.quantizer.schemes import Encoding

Device = Literal["auto", "cpu", "cuda"]


class Kernel(Protocol):
    """One thread's arithmetic and buffers."""

    block_elements: int
    """How many weights it is best given at once."""

    def input_buffer(self, nbytes: int) -> Bits:
        """Bytes to read weights into."""

    def encode(self, bits: Bits, dtype: str, encoding: Encoding) -> tuple[Bits, Bits]:
        """The code bytes and scales of these rows."""


def pick_device(device: Device) -> str:
    if device != "cpu" and _has_gpu():
        return "cuda"
    if device == "cuda":
        raise BlockedError(
            "no_gpu",
            "The device cuda was asked for, but torch finds no CUDA GPU. Install a driver and a "
            "CUDA build of torch, or use the device cpu or auto.",
        )
    return "cpu"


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
