"""Turns stored bits and codes back into float32, and measures what quantizing lost."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelyard.services.quantizer.headers import FLOAT_NAMES, ITEM_BYTES, Stored
from modelyard.services.quantizer.schemes import Encoding
from modelyard.system.threads import off_loop

Bits = NDArray[Any]
"""Values as unsigned integers of their own width, since numpy has no bfloat16 or float8."""
Floats = NDArray[np.float32]

# The bits of infinity. Without the sign, anything from there up is infinite or NaN.
_INFINITY = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, "F64": 0x7FF << 52, "F8_E4M3": 0x7F}
_BLOCK_ELEMENTS = 1 << 22
_REMEMBERED_PAIRS = 256

_equal: dict[tuple[object, ...], bool] = {}


def _fp8_values() -> Floats:
    codes = np.arange(128)
    exponent, fraction = codes >> 3, (codes & 7) / 8
    values = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    return np.concatenate([values, -values]).astype(np.float32)


_FP8_VALUES = _fp8_values()


def bits_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(f"<u{ITEM_BYTES[dtype]}")


def as_bits(stored: Stored, data: bytes | memoryview) -> Bits:
    """A whole tensor in row order, from the bytes of its span."""
    flat = np.frombuffer(data, bits_type(stored.dtype))
    if stored.strides is None:
        return flat.reshape(stored.shape)
    strides = [step * flat.itemsize for step in stored.strides]
    return np.ascontiguousarray(np.lib.stride_tricks.as_strided(flat, stored.shape, strides))


async def read_bits(stored: Stored) -> Bits:
    data = await stored.file.read_bulk(stored.offset, len(stored.span))
    return await off_loop(lambda: as_bits(stored, data))


def row_blocks(stored: Stored) -> Iterator[tuple[slice, Stored]]:
    """A tensor in parts that are small enough to hold. One not in row order comes whole."""
    rows, *rest = stored.shape
    width = stored.elements // rows
    step = rows if stored.strides else max(1, _BLOCK_ELEMENTS // width)
    for start in range(0, rows, step):
        offset = stored.offset + start * width * ITEM_BYTES[stored.dtype]
        shape = min(step, rows - start), *rest
        yield slice(start, start + step), replace(stored, offset=offset, shape=shape)


async def same_values(one: Stored, other: Stored) -> bool:
    """Stops at the first difference. What had to be downloaded is not compared again."""
    if one.shape != other.shape or bool(one.strides) != bool(other.strides):
        return False
    if one.file.path and other.file.path:
        return await _compare(one, other)
    key = tuple([(await t.file.content_id(), t.offset, t.shape) for t in (one, other)])
    if (known := _equal.get(key)) is None:
        known = _equal[key] = await _compare(one, other)
        if len(_equal) > _REMEMBERED_PAIRS:
            del _equal[next(iter(_equal))]
    return known


async def _compare(one: Stored, other: Stored) -> bool:
    def equal(ours: Bits, theirs: Bits) -> bool:
        if one.dtype == other.dtype:
            return np.array_equal(ours, theirs)
        widens = one.dtype in FLOAT_NAMES and other.dtype in FLOAT_NAMES
        return widens and np.array_equal(as_floats(ours, one.dtype), as_floats(theirs, other.dtype))

    blocks = list(zip(row_blocks(one), row_blocks(other), strict=True))
    for (_, ours), (_, theirs) in reversed(blocks):  # new tokens' rows come last
        if not await off_loop(partial(equal, await read_bits(ours), await read_bits(theirs))):
            return False
    return True


def as_floats(bits: Bits, dtype: str) -> Floats:
    if dtype == "BF16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return bits.view(f"<f{bits.itemsize}").astype(np.float32)


def is_finite(bits: Bits, dtype: str) -> bool:
    if dtype not in _INFINITY or not bits.size:
        return True
    # Read as signed, the largest is the worst positive value; as unsigned, the worst negative.
    sign = 1 << (8 * bits.itemsize - 1)
    worst = max(int(bits.view(f"<i{bits.itemsize}").max()), int(bits.max()) & ~sign)
    return worst < _INFINITY[dtype]


def decode(codes: Bits, scales: Floats, encoding: Encoding) -> Floats:
    """The weights that these rows of code bytes and their scales stand for."""
    if encoding.kind == "float":
        values = _FP8_VALUES[codes]
    elif not encoding.packed:
        values = codes.view(np.int8).astype(np.float32)
    else:
        unsigned = np.stack([codes & 15, codes >> 4], axis=-1) if encoding.bits == 4 else codes
        values = unsigned.astype(np.float32) + np.float32(encoding.limits[0])
    grouped: Floats = values.reshape(*scales.shape, -1) * scales[..., None]
    return grouped.reshape(len(codes), -1)


def squared_error(
    bits: Bits, codes: Bits, scales: Bits, dtype: str, encoding: Encoding
) -> tuple[float, float]:
    """The sums of squares of the error and of the original, over these rows."""
    original = as_floats(bits, dtype)
    error = decode(codes, as_floats(scales, dtype), encoding) - original
    return (
        float(np.square(error, dtype=np.float64).sum()),
        float(np.square(original, dtype=np.float64).sum()),
    )
