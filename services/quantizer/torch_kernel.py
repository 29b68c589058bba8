"""Quantizes any float dtype with torch, on the CPU or a GPU, and merges LoRA factors."""

import warnings

import torch

from modelyard.services.quantizer.codes import Bits, Floats, bits_type
from modelyard.services.quantizer.headers import FLOAT_NAMES
from modelyard.services.quantizer.schemes import Encoding


def quantize(weights: torch.Tensor, encoding: Encoding) -> tuple[torch.Tensor, torch.Tensor]:
    """The code bytes and scales of a matrix. A NaN or infinity shows in the scales.

    Dividing in the weights' own dtype is what gives llm-compressor's bytes.
    """
    groups = weights.view(len(weights), -1, encoding.group or weights.shape[1])
    largest = groups.abs().amax(dim=-1, keepdim=True)
    # By a tensor, because CUDA turns division by a number into an inexact multiplication.
    scales = largest / torch.full_like(largest, encoding.half_range)
    scales.masked_fill_(scales == 0, torch.finfo(scales.dtype).eps)
    low, high = encoding.limits
    values = (groups / scales).view(weights.shape).clamp_(low, high)
    if encoding.kind == "float":
        codes = values.add_(0.0).to(torch.float8_e4m3fn).view(torch.uint8)  # -0 + 0 is 0
    elif not encoding.packed:
        codes = values.round_().to(torch.int8).view(torch.uint8)
    else:
        codes = values.round_().sub_(low).to(torch.uint8)
        if encoding.bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return codes, scales.squeeze(-1)


def add_product(bits: Bits, dtype: str, left: Floats, right: Floats) -> None:
    """Add `left @ right` to these rows in place, rounding once."""
    weights = as_tensor(bits, dtype)
    weights.copy_(torch.addmm(weights.float(), torch.from_numpy(left), torch.from_numpy(right)))


def as_tensor(bits: Bits, dtype: str) -> torch.Tensor:
    return torch.from_numpy(bits).view(getattr(torch, FLOAT_NAMES[dtype]))


def has_gpu() -> bool:
    with warnings.catch_warnings(action="ignore"):  # about a driver that the caller may not need
        return torch.cuda.is_available()


class TorchKernel:
    """Holds one thread's buffers. What a method returns is valid until it is called again.

    On a GPU the buffers are pinned and each thread has its own stream, so that one thread's
    copies overlap another's arithmetic, reads and writes.
    """

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._stream = torch.cuda.Stream() if self._device.type == "cuda" else None
        self._buffers: dict[str, torch.Tensor] = {}
        self.block_elements = 1 << (19 if self._stream is None else 23)

    def input_buffer(self, nbytes: int) -> Bits:
        return self._buffer("input", nbytes).numpy()

    def encode(self, bits: Bits, dtype: str, encoding: Encoding) -> tuple[Bits, Bits]:
        with torch.cuda.stream(self._stream):
            weights = as_tensor(bits, dtype).to(self._device, non_blocking=True)
            codes, scales = quantize(weights, encoding)
            codes, scales = self._to_host("codes", codes), self._to_host("scales", scales)
        if self._stream is not None:
            self._stream.synchronize()
        return codes.numpy(), scales.numpy().view(bits_type(dtype))

    def _to_host(self, name: str, matrix: torch.Tensor) -> torch.Tensor:
        data = matrix.contiguous().view(torch.uint8)
        return self._buffer(name, data.numel()).view(data.shape).copy_(data, non_blocking=True)

    def _buffer(self, name: str, nbytes: int) -> torch.Tensor:
        if name not in self._buffers or len(self._buffers[name]) < nbytes:
            pinned = self._stream is not None
            self._buffers[name] = torch.empty(nbytes, dtype=torch.uint8, pin_memory=pinned)
        return self._buffers[name][:nbytes]
