"""Multiplies by a weight with the fastest kernel here that loses none of its precision."""

import functools
import math
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from modelyard.services.predictor.dequantize import Matrix

Product = Callable[[Tensor], Tensor]
Kernel = Callable[[Matrix], Product | None]

_BLOCK_WEIGHTS = 2**23  # packing works on float32 copies, which this keeps small
_PROBE_SHAPE = (1024, 512)
_PROBE_ROWS = 8


def linear(
    matrix: Matrix, bias: Tensor | None, device: torch.device, dtype: torch.dtype = torch.float32
) -> Product:
    """Return the function `x @ matrix.T + bias`, for rows `x` of this type."""
    if can_pack(device, dtype):
        products = [_pack(block.plain()) for block in matrix.blocks(_BLOCK_WEIGHTS)]
    else:
        products = [plain(matrix, device, dtype)]
    return joined(products, None if bias is None else bias.to(device, dtype))


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32


def joined(products: list[Product], bias: Tensor | None) -> Product:
    """The products' outputs side by side, plus the bias."""

    def side_by_side(x: Tensor) -> Tensor:
        return torch.cat([product(x) for product in products], dim=-1)

    whole = products[0] if len(products) == 1 else side_by_side
    return whole if bias is None else lambda x: whole(x).add_(bias)


def fbgemm_fp16(matrix: Matrix) -> Product | None:
    """Store float16 and compute in float32, which halves the memory that a step must read.

    int8 and fp8 values, bfloat16 weights, and int4 values times a bfloat16 scale all fit
    float16's 11 bits, once a power of two has moved them to the top of its range.
    """
    values = matrix.values.to(torch.float32)
    scale = matrix.scale
    if matrix.values.element_size() > 1:
        low, high = values.aminmax()
        shift = 2.0 ** (15 - math.frexp(max(-float(low), float(high), 1e-20))[1])
        values = values * shift
        if not float((values - values.half()).abs_().max()) <= 2**-24:
            return None
        scale = (torch.ones(len(values)) if scale is None else scale) / shift
    factor = torch.ones(len(values)) if scale is None else scale.contiguous()
    packed = torch.ops.quantized.linear_prepack_fp16(values, None)
    multiply = torch.ops.quantized.linear_dynamic_fp16
    return lambda x: multiply(x, packed).mul_(factor)


def onednn_fp32(matrix: Matrix) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.dense(), _PROBE_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise
    return lambda x: multiply(x, packed, None, "none", [], "")


def plain(
    matrix: Matrix, device: torch.device | None = None, dtype: torch.dtype = torch.float32
) -> Product:
    weight = (matrix.to(device) if device else matrix).dense(dtype)
    return lambda x: torch.nn.functional.linear(x, weight)


@functools.cache
def ranked() -> list[Kernel]:
    """The CPU kernels that run here and give the right answer, fastest first."""
    generator = torch.Generator().manual_seed(0)
    matrix = Matrix(torch.randn(_PROBE_SHAPE, generator=generator).bfloat16())
    x = torch.randn(_PROBE_ROWS, _PROBE_SHAPE[1], generator=generator)
    known: list[Kernel] = [fbgemm_fp16, onednn_fp32, plain]
    seconds = {kernel: _probe(kernel, matrix, x) for kernel in known}
    # The probe's matrix stays in the processor's cache. A model's does not, so size counts too.
    seconds[fbgemm_fp16] /= 2
    return sorted((k for k in seconds if seconds[k] < math.inf), key=seconds.__getitem__)


def _probe(kernel: Kernel, matrix: Matrix, x: Tensor) -> float:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch has deprecated the float16 kernel
            product = kernel(matrix)
            if not product or not torch.allclose(product(x), x @ matrix.dense().T, atol=1e-3):
                return math.inf
    except (AttributeError, RuntimeError, TypeError):  # not in this torch, or not on this processor
        return math.inf
    best = math.inf
    for _ in range(8):
        start = time.perf_counter()
        product(x)
        best = min(best, time.perf_counter() - start)
    return best


def _pack(matrix: Matrix) -> Product:
    return next(product for kernel in ranked() if (product := kernel(matrix)))
