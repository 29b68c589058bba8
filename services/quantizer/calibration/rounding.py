"""Chooses a matrix's codes so that its outputs, rather than its weights, stay what they were."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from modelyard.services.quantizer.calibration.polishing import polish
from modelyard.services.quantizer.calibration.products import linear, quick, solve
from modelyard.services.quantizer.schemes import Encoding
from modelyard.services.quantizer.torch_kernel import block_elements, pack

# A few thousand tokens overstate how inputs go together. So the Hessian's diagonal gains these
# shares of itself and of its mean, and only a part of the least-squares step is taken.
_OWN_DAMPING, _MEAN_DAMPING = 0.55, 0.07
_STEP = 0.8
_SHRINKS = (1.06, 1.03, 1.0, 0.97, 0.94, 0.91, 0.87, 0.82)
_BLOCK = 64

Missed = Literal["inputs", "outputs"]


class Codes(NamedTuple):
    """A matrix as it is stored."""

    codes: Tensor
    scales: Tensor


def fit(
    weights: Tensor,
    hessian: Tensor,
    pull: Tensor,
    missed: Missed,
    encoding: Encoding,
    dtype: torch.dtype,
) -> Codes:
    """The codes that best map some inputs to the outputs that are wanted of them.

    `hessian` is `inputs.T @ inputs`, and `pull` is `inputs.T @ misses`, where the misses are what
    the inputs or the outputs lack. The weights first move toward the least-squares solution. Then
    comes GPTQ: the columns still to be rounded make up for the error of those that are. The
    strongest inputs go first. The scales are fixed beforehand, so that order leaves no trace.
    Four-bit codes and their scales are then polished.
    """
    order = hessian.diagonal().argsort(stable=True)
    back, damped = order.argsort(), hessian.clone()
    # Damping also makes a singular Hessian regular, and leaves a dead input's weights in place.
    floor = _MEAN_DAMPING * float(hessian.diagonal().mean()) or 1.0
    damped.diagonal().mul_(1 + _OWN_DAMPING).add_(floor)
    lower = torch.linalg.cholesky(damped.index_select(0, order).index_select(1, order))
    move = solve(lower, pull.index_select(0, order)).index_select(0, back)
    wanted = (linear(move, weights).float() if missed == "inputs" else move).mul_(_STEP)
    wanted += weights.T.contiguous()
    pivots = lower.diagonal().clone()
    scales = search_scales(wanted.T, pivots.square()[back], encoding, dtype).T.contiguous()
    by_group = scales.float().unbind()
    steps = [by_group[at] for at in (order // (len(order) // len(scales))).tolist()]
    values = _feed_back(wanted.index_select(0, order), lower.div_(pivots), steps, encoding)
    values = values.index_select(0, back)
    if encoding.bits == 4:  # at eight, it is the activations' rounding that counts
        polish(values, scales, wanted, damped, encoding)
    return Codes(pack(values.T.contiguous(), encoding), scales.T.contiguous())


def search_scales(weights: Tensor, costs: Tensor, encoding: Encoding, dtype: torch.dtype) -> Tensor:
    """Each group's scale, given what a squared error costs in each column.

    There is one more code below zero than above it. A four-bit group whose largest weight is
    positive takes a negative scale, and so gets that code.
    """
    (low, high), size = encoding.limits, encoding.group or weights.shape[1]
    signed, costs = encoding.bits == 4, costs.view(-1, size)
    found = []
    for block in weights.split(max(1, block_elements(weights.device.type) // 4 // len(weights.T))):
        groups = block.contiguous().view(len(block), -1, size)
        least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if signed:
            widest = torch.where(most > -least, most, least) / low
        else:
            widest = torch.maximum(most, -least) / high
        tried, losses = [], []
        for shrink in _SHRINKS if signed else (1.0,):
            scales = (widest * shrink).to(dtype).float()
            scales.masked_fill_(scales == 0, torch.finfo(dtype).eps)
            exact = groups / scales
            misses = exact.round().clamp_(low, high).sub_(exact).square_()
            losses.append(misses.mul_(costs).sum(-1, keepdim=True).mul_(scales.square()))
            tried.append(scales)
        found.append(torch.cat(tried, -1).gather(-1, torch.cat(losses, -1).argmin(-1, True)))
    return torch.cat(found).squeeze(-1).to(dtype)


def _feed_back(columns: Tensor, shares: Tensor, steps: list[Tensor], encoding: Encoding) -> Tensor:
    """The codes of columns that lie in rows, from the last on. `columns` become their errors.

    With H = L D L', a column aims at its weights plus the later columns' errors times L.
    """
    (low, high), values = encoding.limits, torch.empty_like(columns)
    done = quick(columns)  # cast once, since every later block reads them
    for stop in range(len(columns), 0, -_BLOCK):
        block = slice(max(0, stop - _BLOCK), stop)
        torch.add(columns[block], linear(shares[stop:, block].T, done[stop:].T), out=values[block])
        within, errors = shares[block, block].T.triu(1), columns[block]
        each = zip(values[block], errors, within, steps[block], strict=True)
        across = errors.T
        for value, error, share, step in reversed(list(each)):
            value.addmv_(across, share).div_(step).round_().clamp_(low, high)
            error.addcmul_(value, step, value=-1)
        done[block] = errors
    return values
