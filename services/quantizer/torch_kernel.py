"""Quantizes, decodes and merges LoRA factors with torch, on the CPU or a GPU."""

import warnings

import torch

from modelyard.services.quantizer.codes import Bits, Floats, bits_type
from modelyard.services.quantizer.factors import Factors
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
    return pack(values, encoding), scales.squeeze(-1)


def pack(values: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """The code bytes of the nearest codes to these values within the limits, which it spoils."""
    if encoding.kind == "float":
        return values.add_(0.0).to(torch.float8_e4m3fn).view(torch.uint8)  # -0 + 0 is 0
    if not encoding.packed:
        return values.round_().to(torch.int8).view(torch.uint8)
    codes = values.round_().sub_(encoding.limits[0]).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4 if encoding.bits == 4 else codes


def dequantize(codes: torch.Tensor, scales: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """The float32 weights that these rows of code bytes and their scales stand for."""
    if encoding.kind == "float":
        values = codes.view(torch.float8_e4m3fn).float()
    elif not encoding.packed:
        values = codes.view(torch.int8).float()
    else:
        unsigned = torch.stack([codes & 15, codes >> 4], dim=-1) if encoding.bits == 4 else codes
        values = unsigned.float().add_(encoding.limits[0])
    return values.view(*scales.shape, -1).mul_(scales.float()[..., None]).view(len(codes), -1)


def merged(weights: torch.Tensor, factors: Factors, start: int) -> torch.Tensor:
    """The rows from `start` on plus their change, in float32 on their device and rounded once."""

    def moved(numbers: Floats) -> torch.Tensor:
        return torch.from_numpy(numbers).to(weights.device)

    height, stop, parts = factors.left.shape[1], start + len(weights), []
    for expert in range(start // height, (stop - 1) // height + 1):
        top = expert * height
        first, last = max(start, top), min(stop, top + height)
        left, right = factors.left[expert, first - top : last - top], factors.right[expert]
        rows = weights[first - start : last - start].float()
        parts.append(torch.addmm(rows, moved(left), moved(right)))
    total = parts[0] if len(parts) == 1 else torch.cat(parts)
    if factors.row_norms is not None:
        total *= (moved(factors.row_norms[start:stop]) / total.norm(dim=1))[:, None]
    if factors.column_gains is not None:
        total *= moved(factors.column_gains)
    return total.to(weights.dtype)


def add_product(bits: Bits, dtype: str, factors: Factors, start: int, device: str) -> None:
    """Merge the change into the rows from `start` on, in place."""
    weights = as_tensor(bits, dtype)
    weights.copy_(merged(weights.to(device), factors, start))


def block_elements(device: str) -> int:
    """How many weights to work on at once: what a CPU's cache holds, or enough to fill a GPU."""
    return 1 << (19 if device == "cpu" else 23)


def as_tensor(bits: Bits, dtype: str) -> torch.Tensor:
    return torch.from_numpy(bits).view(getattr(torch, FLOAT_NAMES[dtype]))


def has_gpu() -> bool:
    with warnings.catch_warnings(action="ignore"):  # about a driver that the caller may not need
        return torch.cuda.is_available()


def round_tokens(inputs: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """A layer's input, rounded with one scale for each token, as the serving kernels do."""
    codes, scales = quantize(inputs.reshape(-1, inputs.shape[-1]).contiguous(), encoding)
    return dequantize(codes, scales, encoding).view(inputs.shape)


class TorchKernel:
    """Holds one thread's buffers. What a method returns is valid until it is called again.

    For a GPU the buffers are pinned. All threads share one stream, because torch keeps a cache
    of the GPU's memory for each.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._buffers: dict[str, torch.Tensor] = {}
        self.block_elements = block_elements(device)

    def input_buffer(self, nbytes: int) -> Bits:
        return self._buffer("input", nbytes).numpy()

    def encode(self, bits: Bits, dtype: str, encoding: Encoding) -> tuple[Bits, Bits]:
        codes, scales = quantize(as_tensor(bits, dtype).to(self._device), encoding)
        return self._to_host("codes", codes), self._to_host("scales", scales).view(bits_type(dtype))

    def _to_host(self, name: str, matrix: torch.Tensor) -> Bits:
        data = matrix.contiguous().view(torch.uint8)
        return self._buffer(name, data.numel()).view(data.shape).copy_(data).numpy()

    def _buffer(self, name: str, nbytes: int) -> torch.Tensor:
        if name not in self._buffers or len(self._buffers[name]) < nbytes:
            pinned = self._device == "cuda"
            self._buffers[name] = torch.empty(nbytes, dtype=torch.uint8, pin_memory=pinned)
        return self._buffers[name][:nbytes]
