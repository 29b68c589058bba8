"""Matrix products, which are most of calibration's time."""

import torch
from torch import Tensor

_GRAM_BLOCK = 192
_ROWS_AT_ONCE = 1024
_HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def quick_type(device: torch.device) -> torch.dtype:
    """What products are taken in. Where a CPU has bfloat16, it is twice as fast."""
    return torch.bfloat16 if device.type == "cpu" and _HAS_BFLOAT16 else torch.float32


def quick(matrix: Tensor) -> Tensor:
    return matrix.to(quick_type(matrix.device)).contiguous()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the type of the inputs, and as exact as the quick type."""
    if not (inputs.is_cpu and inputs.numel() and torch.backends.mkldnn.is_available()):
        return torch.nn.functional.linear(inputs, weight.to(inputs.dtype), bias)
    # On AMD's processors, torch's own float32 product takes twice as long as oneDNN's.
    product, weight, rows = torch.ops.mkldnn._linear_pointwise, quick(weight), inputs.flatten(0, -2)
    outputs = rows.new_empty(len(rows), len(weight))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        outputs[some] = product(quick(rows[some]), weight, None, "none", [], "")
    return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], -1)


def gram(rows: Tensor) -> Tensor:
    """`rows @ rows.T` in float32, of which only one triangle is computed."""
    product = rows.new_empty(len(rows), len(rows), dtype=torch.float32)
    for start in range(0, len(rows), _GRAM_BLOCK):
        some = slice(start, start + _GRAM_BLOCK)
        strip = linear(rows[start:], rows[some])
        product[start:, some], product[some, start:] = strip, strip.T
    return product
