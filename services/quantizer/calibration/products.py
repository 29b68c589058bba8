"""Matrix products, which are most of calibration's time."""

from collections.abc import Iterable

import torch
from torch import Tensor

_BLOCK = 192
_HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def quick_type(device: torch.device) -> torch.dtype:
    """What products are taken in. Where a CPU has bfloat16, it is twice as fast."""
    return torch.bfloat16 if device.type == "cpu" and _HAS_BFLOAT16 else torch.float32


def quick(values: Tensor) -> Tensor:
    return values.to(quick_type(values.device))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the quick type, which spares what follows half of its memory traffic."""
    inputs, weight, bias = quick(inputs), quick(weight), None if bias is None else quick(bias)
    has_onednn = inputs.is_cpu and torch.backends.mkldnn.is_available()
    if has_onednn and inputs.dtype == torch.float32 and inputs.numel():
        # On AMD's processors, torch's own float32 product takes twice as long as oneDNN's.
        product = torch.ops.mkldnn._linear_pointwise
        outputs: Tensor = product(inputs.contiguous(), weight.contiguous(), bias, "none", [], "")
        return outputs
    return torch.nn.functional.linear(inputs, weight, bias)


def moments(parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The sums of `inputs.T @ inputs` and `inputs.T @ misses` over pairs of the two, in float32."""
    hessian = pull = torch.empty(0)
    for inputs, misses in parts:
        channels = quick(inputs).T.contiguous()
        if not len(hessian):
            hessian = torch.zeros(len(channels), len(channels), device=inputs.device)
            pull = hessian.new_zeros(len(channels), misses.shape[1])
        for some in _blocks(hessian):  # one triangle is enough
            hessian[some.start :, some] += linear(channels[some.start :], channels[some])
        pull += linear(channels, misses.T)
    for some in _blocks(hessian):
        hessian[some, some.stop :] = hessian[some.stop :, some].T
    return hessian, pull


def solve(lower: Tensor, values: Tensor) -> Tensor:
    """`torch.cholesky_solve` in place, with nearly all of the work left to `linear`."""
    _substitute(lower, values, upper=False)
    _substitute(lower.T, values, upper=True)
    return values


def _substitute(triangle: Tensor, values: Tensor, *, upper: bool) -> None:
    if len(triangle) <= _BLOCK:
        identity = torch.eye(len(triangle), device=triangle.device)
        inverse = torch.linalg.solve_triangular(triangle, identity, upper=upper)
        values.copy_(linear(inverse, values.T))
        return
    halves = slice(len(triangle) // 2), slice(len(triangle) // 2, None)
    first, second = reversed(halves) if upper else halves
    _substitute(triangle[first, first], values[first], upper=upper)
    values[second] -= linear(triangle[second, first], values[first].T)
    _substitute(triangle[second, second], values[second], upper=upper)


def _blocks(rows: Tensor) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, len(rows), _BLOCK)]
