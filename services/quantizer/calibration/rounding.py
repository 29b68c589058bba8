"""Chooses a matrix's codes so that its outputs, rather than its weights, stay what they were."""

from typing import NamedTuple

import torch
from torch import Tensor

from modelyard.services.quantizer.schemes import Encoding
from modelyard.services.quantizer.torch_kernel import block_elements, pack

# Both are shares of the Hessian's mean diagonal.
_DAMPING = 0.01
_RIDGE = 0.01
_STEP = 0.5
_SHRINKS = (1.1, 1.06, 1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8, 0.75)
_BLOCK = 64
_GRAM_BLOCK = 192


class Codes(NamedTuple):
    """A matrix as it is stored."""

    codes: Tensor
    scales: Tensor


def gram(inputs: Tensor) -> Tensor:
    """`inputs.T @ inputs`, of which only one triangle is computed."""
    width = inputs.shape[1]
    product = inputs.new_empty(width, width)
    for start in range(0, width, _GRAM_BLOCK):
        rows = slice(start, start + _GRAM_BLOCK)
        strip = inputs[:, rows].T @ inputs[:, start:]
        product[rows, start:], product[start:, rows] = strip, strip.T
    return product


def cholesky(hessian: Tensor, damping: float) -> Tensor:
    """The lower factor, with as much more damping as a singular Hessian needs."""
    added = damping * float(hessian.diagonal().mean()) or 1.0
    while True:
        damped = hessian.clone()
        damped.diagonal().add_(added)
        lower: Tensor
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return lower
        added *= 10


def refit(weights: Tensor, hessian: Tensor, cross: Tensor) -> Tensor:
    """Move the weights toward the least-squares map from their inputs to the wanted outputs.

    `cross` is `wanted.T @ inputs`. Where the inputs say nothing, the weights stay.
    """
    pull = torch.addmm(cross, weights, hessian, alpha=-1)
    return weights.add(torch.cholesky_solve(pull.T, cholesky(hessian, _RIDGE)).T, alpha=_STEP)


def round_with_feedback(
    weights: Tensor, hessian: Tensor, encoding: Encoding, dtype: torch.dtype
) -> Codes:
    """GPTQ: the columns still to be rounded make up for the error of those that are.

    The strongest inputs go first. The scales are fixed beforehand, so the order leaves no trace.
    """
    order = hessian.diagonal().argsort(stable=True)
    back = order.argsort()
    lower = cholesky(hessian[order[:, None], order], _DAMPING)
    pivots = lower.diagonal().clone()
    scales = search_scales(weights, pivots.square()[back], encoding, dtype)
    groups = order // (weights.shape[1] // scales.shape[1])
    values = _feed_back(
        weights.T[order].contiguous(),
        lower.div_(pivots),
        scales.T.float().contiguous(),
        groups.tolist(),
        encoding,
    )
    return Codes(pack(values[back].T.contiguous(), encoding), scales)


def search_scales(weights: Tensor, costs: Tensor, encoding: Encoding, dtype: torch.dtype) -> Tensor:
    """Each group's scale, given what a squared error costs in each column.

    There is one more code below zero than above it. A four-bit group whose largest weight is
    positive takes a negative scale, and so gets that code.
    """
    (low, high), size = encoding.limits, encoding.group or weights.shape[1]
    signed, costs = encoding.bits == 4, costs.view(-1, size)
    found = []
    for block in weights.split(max(1, block_elements(weights.device.type) // 4 // len(weights.T))):
        groups = block.reshape(len(block), -1, size)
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


def _feed_back(
    columns: Tensor, shares: Tensor, scales: Tensor, groups: list[int], encoding: Encoding
) -> Tensor:
    """The codes of columns that lie in rows, from the last on. `columns` become their errors.

    With H = L D L', a column aims at its weights plus the later columns' errors times L.
    """
    (low, high), values, steps = encoding.limits, torch.empty_like(columns), scales.unbind()
    for stop in range(len(columns), 0, -_BLOCK):
        block = slice(max(0, stop - _BLOCK), stop)
        torch.addmm(columns[block], shares[stop:, block].T, columns[stop:], out=values[block])
        within, errors = shares[block, block].T.triu(1), columns[block]
        each = zip(values[block], errors, within, groups[block], strict=True)
        across = errors.T
        for value, error, share, group in reversed(list(each)):
            value.addmv_(across, share).div_(steps[group]).round_().clamp_(low, high)
            error.addcmul_(value, steps[group], value=-1)
    return values
