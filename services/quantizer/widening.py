"""Reads a weight as float32 on a device. It travels as stored, and is widened there in blocks."""

from collections.abc import Callable

import torch

from modelyard.services.quantizer.codes import Bits, read_bits
from modelyard.services.quantizer.factors import Stacks, read_factors
from modelyard.services.quantizer.headers import FLOAT_NAMES, Shape, Stored
from modelyard.services.quantizer.torch_kernel import block_elements, dequantize, merged
from modelyard.services.quantizer.weights import Weight
from modelyard.system.threads import off_loop

_FLOATS = {name: getattr(torch, full) for name, full in (FLOAT_NAMES | {"F64": "float64"}).items()}


async def read_original(weight: Weight, device: str, stacks: Stacks | None = None) -> torch.Tensor:
    """As it was before rounding, with any adapter merged."""
    dtype, bits = weight.stored.dtype, await read_bits(weight.stored)
    if dtype not in _FLOATS:
        return await off_loop(lambda: _moved(bits, device))
    factors = await read_factors(weight, stacks) if weight.delta else None
    matrix = bits.reshape(-1, bits.shape[-1] if factors else 1)

    def block(rows: slice) -> torch.Tensor:
        values = _moved(matrix[rows], device).view(_FLOATS[dtype])
        return merged(values, factors, rows.start) if factors else values

    return await off_loop(lambda: _in_blocks(matrix.shape, block, device).view(bits.shape))


async def read_written(weight: Weight, written: dict[str, Stored], device: str) -> torch.Tensor:
    """As the artifact's tensors hold it."""
    tensors = [written[name] for name, _, _ in weight.outputs]
    if (encoding := weight.encoding) is None:
        return await read_original(Weight(weight.name, tensors[0]), device)
    codes, scales = await read_bits(tensors[0]), await read_bits(tensors[1])

    def block(rows: slice) -> torch.Tensor:
        return dequantize(
            _moved(codes[rows], device).view(torch.uint8),
            _moved(scales[rows], device).view(_FLOATS[tensors[1].dtype]),
            encoding,
        )

    return await off_loop(lambda: _in_blocks(weight.stored.shape, block, device))


def _in_blocks(shape: Shape, block: Callable[[slice], torch.Tensor], device: str) -> torch.Tensor:
    whole = torch.empty(shape, dtype=torch.float32, device=device)
    step = max(1, block_elements(device) // shape[1])
    for start in range(0, shape[0], step):
        whole[start : start + step] = block(slice(start, start + step))
    return whole


def _moved(bits: Bits, device: str) -> torch.Tensor:
    """A copy, as signed integers of the same width."""
    return torch.tensor(bits.view(f"<i{bits.itemsize}"), device=device)
