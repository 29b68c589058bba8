"""Multiplies by a weight that stays as it is stored: a block at a time, or in 8 bits."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.kernels import Product

FP8 = torch.float8_e4m3fn
# A CPU's block stays in its cache. A GPU's is large, since each costs several kernel launches.
_CPU_BLOCK_WEIGHTS, _GPU_BLOCK_WEIGHTS = 2**19, 2**26
_ALIGNMENT = 16  # CUDA's 8-bit products want both sides of a weight to be multiples of this
_INT8_ROWS = 32  # and its int8 product refuses 16 rows or fewer
_TOPS = {FP8: 448, torch.int8: 127}
_PROBE_SHAPE = (128, 256)
_PROBE_ROWS = (1, 8, 300)


def block_weights(device: torch.device) -> int:
    return _CPU_BLOCK_WEIGHTS if device.type == "cpu" else _GPU_BLOCK_WEIGHTS


def widening(matrix: Matrix, dtype: torch.dtype) -> Product:
    """Widen some rows to `dtype`, multiply by them, and let them go."""
    if matrix.scale is None and matrix.values.dtype == dtype:
        return lambda x: linear(x, matrix.values)
    blocks = matrix.blocks(block_weights(matrix.values.device))
    heights = [block.shape[0] for block in blocks]
    # A row's scale can wait for the output, which is far smaller than the weight.
    scale = matrix.scale if matrix.is_plain else None
    widen: Callable[[Matrix, torch.dtype], Tensor] = _cast if matrix.is_plain else Matrix.dense
    if scale is not None and matrix.values.dtype == FP8 and dtype == torch.float32:
        widen, scale = _cast_fp8_over_256, scale * 256

    def product(x: Tensor) -> Tensor:
        # Outputs that were allocated between the blocks would keep the heap from reusing them.
        rows, output = x.reshape(-1, x.shape[-1]), x.new_empty(*x.shape[:-1], matrix.shape[0])
        parts = output.view(len(rows), -1).split_with_sizes(heights, dim=1)
        for block, part in zip(blocks, parts, strict=True):
            torch.mm(rows, widen(block, dtype).T, out=part)
        return output if scale is None else output.mul_(scale)

    return product


def eight_bit(matrix: Matrix, dtype: torch.dtype) -> Product | None:
    """Round each row of the input to the weight's type, as vLLM does, and widen nothing."""
    values, scale = matrix.values, matrix.scale
    if values.dtype not in _TOPS or scale is None or not matrix.is_plain:
        return None
    if any(side % _ALIGNMENT for side in values.shape):
        return None
    multiply = _fp8 if values.dtype == FP8 else _int8
    columns, column_scale = values.contiguous().T, scale.contiguous()[None]
    floor, step = scale.new_tensor(1e-30), 1 / _TOPS[values.dtype]

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        top = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True, dtype=torch.float32)
        row_scale = torch.add(floor, top, alpha=step)  # the floor is for a row of zeros
        output = multiply(rows / row_scale, columns, row_scale, column_scale, dtype)
        return output.view(*x.shape[:-1], -1)

    return product


@functools.cache
def has_product(kind: torch.dtype, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `eight_bit` runs on this device for weights of this type, and is right."""
    if kind not in _TOPS:
        return False
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int) -> Matrix:
        """Rows that 8 bits hold exactly, so that only the output is rounded."""
        values = (torch.rand(rows, _PROBE_SHAPE[1], generator=generator) * 2 - 1) * _TOPS[kind]
        values[:, 0] = _TOPS[kind]
        return Matrix(values.to(kind), 2.0 ** torch.randint(-9, -5, (rows,), generator=generator))

    matrix = draw(_PROBE_SHAPE[0])
    product = eight_bit(matrix.to(device), dtype)

    def is_right(x: Tensor) -> bool:
        expected = linear(x, matrix.dense())
        try:
            found = product and product(x.to(device, dtype)).cpu()
        except RuntimeError:  # this device, or this torch, has no such kernel
            return False
        return found is not None and bool(
            ((found - expected).norm(dim=1) <= 0.01 * expected.norm(dim=1)).all()
        )

    return all(is_right(draw(rows).dense()) for rows in _PROBE_ROWS)


def _cast(block: Matrix, dtype: torch.dtype) -> Tensor:
    return block.values.to(dtype)


def _cast_fp8_over_256(block: Matrix, dtype: torch.dtype) -> Tensor:
    """Move the bits to their places in a float16. A CPU's own cast takes five times as long."""
    bits = block.values.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    return bits.view(torch.float16).to(dtype)


def _fp8(
    rows: Tensor, columns: Tensor, row_scale: Tensor, column_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    return torch._scaled_mm(rows.to(FP8), columns, row_scale, column_scale, out_dtype=dtype)


def _int8(
    rows: Tensor, columns: Tensor, row_scale: Tensor, column_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    count = len(rows)
    codes = columns.new_empty(count + -count % _INT8_ROWS, len(columns))
    codes[:count] = rows.round_()
    sums = torch._int_mm(codes, columns)[:count] * row_scale
    return torch.mul(sums, column_scale, out=torch.empty_like(sums, dtype=dtype))
