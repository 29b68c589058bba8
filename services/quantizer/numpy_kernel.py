"""Quantizes bfloat16 on the CPU with numpy alone, to the same bytes as `torch_kernel`.

It exists because importing torch takes longer than quantizing a billion weights. Every step is
one vectorised pass over reused buffers that are small enough for the CPU's last cache.
"""

from typing import Any

import numpy as np

from modelyard.services.quantizer.codes import Bits, Floats, as_floats
from modelyard.services.quantizer.schemes import Encoding

_EPSILON = 0x3C00  # 2**-7, compressed-tensors' scale for a group of zeros
_MAGNITUDE, _SIGN = 0x7FFF, 0x8000
_FP8_LARGEST, _FP8_SMALLEST_NORMAL = 0x43E0, 0x3C80  # 448 and 2**-6, as bfloat16
_FP8_BIAS = (127 - 7) << 7
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is left in the lowest bits


class NumpyKernel:
    """Holds one thread's buffers. What a method returns is valid until it is called again."""

    block_elements = 1 << 19

    def __init__(self) -> None:
        self._buffers: dict[str, Bits] = {}

    def input_buffer(self, nbytes: int) -> Bits:
        return self._buffer("input", nbytes, np.uint8)

    def encode(self, bits: Bits, dtype: str, encoding: Encoding) -> tuple[Bits, Bits]:
        """The code bytes and scales of these rows. A NaN or infinity shows in the scales."""
        groups = bits.reshape(-1, encoding.group or bits.shape[1])
        with np.errstate(all="ignore"):
            # With a larger buffer, numpy copies the scales out to the full shape before dividing.
            np.setbufsize(max(16, min(groups.shape[1], 8192) // 16 * 16))
            scales = self._scales(groups, encoding)
            quotients = self._quotients(groups, scales)
            if encoding.kind == "float":
                codes = self._fp8_codes(quotients)
            else:
                codes = self._integer_codes(quotients, encoding)
        return codes.reshape(len(bits), -1), scales.reshape(len(bits), -1)

    def _scales(self, groups: Bits, encoding: Encoding) -> Bits:
        # Magnitudes order like their bit patterns, with infinity and NaN on top.
        magnitudes = self._buffer("halves", groups.size, np.uint16)
        np.bitwise_and(groups.reshape(-1), _MAGNITUDE, out=magnitudes)
        largest = np.maximum.reduceat(magnitudes, np.arange(0, groups.size, groups.shape[1]))
        exact = (as_floats(largest, "BF16") / np.float32(encoding.half_range)).view(np.uint32)
        scales = ((exact + 0x7FFF + (exact >> 16 & 1)) >> 16).astype(np.uint16)
        scales[scales == 0] = _EPSILON
        return scales

    def _quotients(self, groups: Bits, scales: Bits) -> Bits:
        """The float32 bits of weight / scale, whose upper halves are that rounded to bfloat16."""
        # Widening into words that start two bytes late fills the upper halves of the aligned
        # words, and keeps their lower halves zero: a cast and a shift in one pass.
        wide = self._buffer("wide", groups.size + 1, np.uint32)
        np.copyto(np.ndarray(groups.shape, np.uint32, wide, offset=2), groups)
        quotients = self._buffer("quotients", groups.size, np.uint32)
        np.divide(
            wide[:-1].view(np.float32).reshape(groups.shape),
            as_floats(scales, "BF16")[:, None],
            out=quotients.view(np.float32).reshape(groups.shape),
        )
        # No quotient of two 8-bit significands lies halfway, so ties need no care.
        quotients += 0x8000
        return quotients

    def _integer_codes(self, quotients: Bits, encoding: Encoding) -> Bits:
        low, high = encoding.limits
        quotients &= 0xFFFF_0000
        values: Floats = quotients.view(np.float32)
        values.clip(low, high, out=values)
        values += np.float32(_ROUNDER - low * encoding.packed)
        codes = self._narrowed("codes", quotients, np.uint8)
        if encoding.bits == 8:
            return codes
        pairs = codes.view(np.uint16)
        pairs |= np.right_shift(pairs, 4, out=self._buffer("halves", pairs.size, np.uint16))
        return self._narrowed("pairs", pairs, np.uint8)

    def _fp8_codes(self, quotients: Bits) -> Bits:
        quotients >>= 16
        values = self._narrowed("values", quotients, np.uint16)
        magnitudes = self._buffer("halves", values.size, np.uint16)
        np.bitwise_and(values, _MAGNITUDE, out=magnitudes)
        tiny = np.flatnonzero(magnitudes < _FP8_SMALLEST_NORMAL)
        tiny_values = values[tiny]

        magnitudes.clip(np.uint16(0), np.uint16(_FP8_LARGEST), out=magnitudes)
        odd = np.right_shift(magnitudes, 4, out=self._buffer("odd", values.size, np.uint16))
        odd &= 1
        magnitudes += odd  # ties go to even
        magnitudes -= _FP8_BIAS - 7
        magnitudes >>= 4
        values >>= 8
        values &= _SIGN >> 8
        magnitudes |= values
        codes = self._narrowed("codes", magnitudes, np.uint8)

        # Subnormal codes count steps of 2**-9. Zero itself has no sign.
        steps = np.rint(np.abs(as_floats(tiny_values, "BF16")) * 512).astype(np.uint8)
        codes[tiny] = steps | (tiny_values > _SIGN).astype(np.uint8) << 7
        return codes

    def _narrowed(self, name: str, array: Bits, dtype: Any) -> Bits:
        narrow = self._buffer(name, array.size, dtype)
        np.copyto(narrow, array, casting="unsafe")
        return narrow

    def _buffer(self, name: str, size: int, dtype: Any) -> Bits:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers[name] = np.zeros(size, dtype)
        return self._buffers[name][:size]
