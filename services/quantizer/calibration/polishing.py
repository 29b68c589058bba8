"""Improves a rounded matrix, now that each choice can be made knowing all the others."""

import torch
from torch import Tensor

from modelyard.services.quantizer.calibration.products import linear, quick
from modelyard.services.quantizer.schemes import Encoding


def polish(
    values: Tensor, scales: Tensor, wanted: Tensor, hessian: Tensor, encoding: Encoding
) -> None:
    """Coordinate descent on the codes' `values` and their `scales`, in place, a group at a time.

    They are to decode to `wanted`. A matrix's columns lie in rows here, and so do its groups.
    """
    size = len(values) // len(scales)
    errors = quick(wanted.addcmul(values, scales.repeat_interleave(size, 0), value=-1))
    for start, scale in zip(range(0, len(values), size), scales, strict=True):
        group = slice(start, start + size)
        codes, within = values[group], hessian[group, group].contiguous()
        pull = linear(hessian[group], errors.T).float()
        _rescale(codes, scale, pull, within)
        _recode(codes, scale, pull, within, encoding)
        _rescale(codes, scale, pull, within)
        errors[group] = wanted[group] - codes * scale


def _rescale(codes: Tensor, scale: Tensor, pull: Tensor, hessian: Tensor) -> None:
    """The least-squares scale for these codes. `pull` is the Hessian times the errors."""
    old, effect = scale.to(torch.float32, copy=True), hessian @ codes
    best = (old + (pull * codes).sum(0) / (effect * codes).sum(0)).to(scale.dtype)
    scale.copy_(best.where(best.isfinite() & (best != 0), scale))
    pull.addcmul_(effect, old - scale)


def _recode(
    codes: Tensor, scale: Tensor, pull: Tensor, hessian: Tensor, encoding: Encoding
) -> None:
    """The best code for each column in turn, with all the others as they are."""
    low, high = encoding.limits
    costs, moves = hessian.diagonal()[:, None], torch.zeros_like(codes)
    aims, across = pull / costs / scale + codes, moves.T
    for aim, code, move, share in zip(aims, codes, moves, hessian / costs, strict=True):
        torch.sub(code, aim.addmv_(across, share).round_().clamp_(low, high), out=move)
    codes.copy_(aims)
    pull.addcmul_(hessian @ moves, scale)
