"""Reads the numbers by which a LoRA changes a weight."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from modelyard.services.quantizer.codes import Bits, Floats, as_floats, read_bits, row_blocks
from modelyard.services.quantizer.headers import Stored
from modelyard.services.quantizer.weights import Weight
from modelyard.system.threads import off_loop

_STACKS_KEPT = 8  # the pairs of two layers


@dataclass(frozen=True)
class Factors:
    """Two matrices for each of a weight's experts, or for itself, whose product is the change."""

    left: Floats
    right: Floats
    row_norms: Floats | None = None
    """DoRA's: the length that each row is then given."""
    column_gains: Floats | None = None
    """DoRA's, for a weight that is stored transposed."""


class Stacks:
    """A layer's experts share one pair of tensors, which this reads once for them all."""

    def __init__(self) -> None:
        self._stacks: dict[Stored, Bits] = {}
        self._turn = asyncio.Lock()

    async def read(self, stack: Stored) -> Bits:
        async with self._turn:
            bits = self._stacks.pop(stack) if stack in self._stacks else await read_bits(stack)
            self._stacks[stack] = bits
            if len(self._stacks) > _STACKS_KEPT:
                del self._stacks[next(iter(self._stacks))]
            return bits


async def read_factors(weight: Weight, stacks: Stacks | None = None) -> Factors:
    delta = weight.delta
    assert delta is not None
    read = stacks.read if stacks and delta.piece else read_bits
    a, b = await read(delta.a), await read(delta.b)

    def widen() -> Factors:
        experts = slice(delta.piece[0], delta.piece[0] + 1) if delta.piece else slice(None)
        down = a.reshape(delta.experts, -1, a.shape[1])[experts]
        up = b.reshape(len(b), -1, delta.experts).transpose(2, 0, 1)[experts]
        left, right = as_floats(up, delta.b.dtype), as_floats(down, delta.a.dtype)
        left *= delta.scale
        if delta.transposed:
            left, right = right.swapaxes(1, 2), left.swapaxes(1, 2)
        first = delta.piece[1] if delta.piece else 0
        return Factors(left[:, first : first + weight.stored.shape[-2]], right)

    factors = await off_loop(widen)
    if delta.magnitude is None:
        return factors
    norms = as_floats(await read_bits(delta.magnitude), delta.magnitude.dtype).ravel()
    if not delta.transposed:
        return replace(factors, row_norms=norms)
    return replace(factors, column_gains=norms / await _column_norms(weight.stored, factors))


async def _column_norms(weight: Stored, factors: Factors) -> Floats:
    squares = np.zeros(weight.shape[1])

    def add(rows: slice, bits: Bits) -> None:
        merged = as_floats(bits, weight.dtype) + factors.left[0, rows] @ factors.right[0]
        squares[:] += np.square(merged).sum(axis=0, dtype=np.float64)

    for rows, block in row_blocks(weight):
        await off_loop(partial(add, rows, await read_bits(block)))
    return np.sqrt(squares).astype(np.float32)
