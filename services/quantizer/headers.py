"""Reads and writes safetensors headers, which say where each tensor's bytes are."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.extent import check_extent
from modelyard.services.quantizer.sources import SourceFile, refuse_lfs_pointer
from modelyard.system.threads import off_loop

Shape = tuple[int, ...]

ITEM_BYTES = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 1),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 2),
    **dict.fromkeys(["U32", "I32", "F32"], 4),
    **dict.fromkeys(["U64", "I64", "F64"], 8),
}
FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MOST_VALUES = 2_000_000  # a tensor takes about ten
_FIRST_READ_BYTES = 64 << 10  # holds most headers, which saves a request
_MAX_DIMENSIONS = 8


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: SourceFile
    offset: int
    dtype: str
    shape: Shape
    strides: Shape | None = None
    """In elements, for a tensor that is not in row order, as a pickle's may be."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]

    @property
    def span(self) -> range:
        if self.strides is None:
            return range(self.offset, self.offset + self.nbytes)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return range(self.offset, self.offset + (last + 1) * ITEM_BYTES[self.dtype])


async def read_header(file: SourceFile) -> dict[str, Stored]:
    """The tensors of a safetensors file, each proven to lie within it."""
    start = await file.read(0, _FIRST_READ_BYTES)
    refuse_lfs_pointer(file.name, start)
    length = int.from_bytes(start[:8], "little")
    if length > _MAX_HEADER_BYTES:
        raise damaged(file, "it does not start with a safetensors header")
    if 8 + length > file.size:
        raise truncated(file, 8 + length)
    if 8 + length > len(start):
        start += await file.read(len(start), 8 + length - len(start))
    return await off_loop(lambda: _parse(file, start[8 : 8 + length]))


def write_header(tensors: Iterable[tuple[str, str, Shape]]) -> tuple[bytes, dict[str, int], int]:
    """For names, dtypes and shapes: a file's first bytes, each tensor's offset, and its size."""
    entries: dict[str, Any] = {}
    end = 0
    # Widest items first keeps every tensor aligned, with no gaps, which the format forbids.
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -ITEM_BYTES[tensor[1]]):
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    offsets = {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
    return header, offsets, len(header) + end


def unstack(stack: Stored, count: int) -> list[Stored]:
    """`count` equal matrices: each expert's rows, in one piece or several."""
    experts, rows, width = stack.shape
    strides, height = stack.strides or (rows * width, width, 1), experts * rows // count
    starts = [
        e * strides[0] + r * strides[1] for e in range(experts) for r in range(0, rows, height)
    ]
    return [
        Stored(
            stack.file,
            stack.offset + start * ITEM_BYTES[stack.dtype],
            stack.dtype,
            (height, width),
            stack.strides and stack.strides[1:],
        )
        for start in starts
    ]


def is_shape(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= _MAX_DIMENSIONS
        and all(type(size) is int and 0 <= size < 1 << 62 for size in value)
    )


def damaged(file: SourceFile, cause: str) -> PermanentError:
    return PermanentError("damaged_file", f"{file.name} is damaged: {cause}. Save it again.")


def truncated(file: SourceFile, needed: int) -> PermanentError:
    return PermanentError(
        "truncated_file",
        f"{file.name} is truncated: it has {file.size:,} bytes and needs at least {needed:,}. "
        "Copy or upload it again.",
    )


def _parse(file: SourceFile, text: bytes) -> dict[str, Stored]:
    try:
        header = text.decode()
        check_extent(header, _MOST_VALUES)
        entries = json.loads(header)
    except ValueError as error:
        raise damaged(file, f"its header is not JSON that can be read ({error})") from error
    if not isinstance(entries, dict):
        raise damaged(file, "its header is not a JSON object")
    entries.pop("__metadata__", None)
    end = 8 + len(text)
    tensors = {name: _tensor(file, name, entry, end) for name, entry in entries.items()}
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise damaged(file, f"{name!r} does not start where the tensor before it ends")
        end += tensor.nbytes
    if end > file.size:
        raise truncated(file, end)
    if end < file.size:
        raise damaged(file, f"{file.size - end:,} bytes follow its last tensor")
    return tensors


def _tensor(file: SourceFile, name: str, entry: Any, data_start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if is_shape(
            shape
        ) and is_shape([start, end]):
            if dtype not in ITEM_BYTES:
                raise damaged(file, f"{name!r} has the unknown type {dtype!r}")
            tensor = Stored(file, data_start + start, dtype, tuple(shape))
            if tensor.nbytes != end - start:
                raise damaged(file, f"the shape of {name!r} does not match its size")
            return tensor
    raise damaged(file, f"the entry for {name!r} lacks a proper type, shape or offsets")
