"""Finds the tensors in a pytorch_model.bin without running its pickle or moving its weights.

This is `weights_only` loading made stricter: the pickle may name only a state dict's few
constructors, and gets inert records for them. Unlike `torch.load`, it works by byte range, so a
file on the Hub is checked before it is downloaded and then streams like any other.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple

from modelyard.errors import ModelyardError, PermanentError
from modelyard.services.quantizer.headers import (
    ITEM_BYTES,
    Shape,
    Stored,
    damaged,
    is_shape,
    truncated,
)
from modelyard.services.quantizer.sources import SourceFile, refuse_lfs_pointer
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

_STORAGE_TYPES = {
    "BFloat16Storage": "BF16",
    "HalfStorage": "F16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}
_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header, ending in the lengths of what follows it
_BLOCK_BYTES = 256 << 10
_MAX_PICKLE_BYTES = 32 << 20
_MOST_STEPS = 500_000  # a tensor takes about 30


class _Storage(NamedTuple):
    key: str
    dtype: str
    nbytes: int


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: Shape
    strides: Shape


class _MissingBlockError(BaseException):
    """Not an Exception, so that no reader's error handling swallows it."""


class _Blocks(io.RawIOBase):
    """A file of which only some blocks have been fetched."""

    def __init__(self, size: int) -> None:
        self.size, self.position = size, 0
        self.blocks: dict[int, bytes] = {}

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, min(len(buffer), self.size - self.position))
        filled = 0
        while filled < wanted:
            number, skip = divmod(self.position + filled, _BLOCK_BYTES)
            if number not in self.blocks:
                raise _MissingBlockError(number)
            piece = self.blocks[number][skip : skip + wanted - filled]
            if not piece:
                raise EOFError
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)
        self.position += filled
        return filled


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Any, name: str) -> None:
        super().__init__(stream)
        self.name = name
        self.storages: dict[str, _Storage] = {}
        self._stream = stream

    def load(self) -> Any:
        """Counts the steps first: one can fill 200 bytes, and one with a large index gigabytes."""
        start = self._stream.tell()
        for count, (step, argument, _) in enumerate(pickletools.genops(self._stream)):
            if max(count, int(argument or 0) if step.name.endswith("PUT") else 0) > _MOST_STEPS:
                raise PermanentError(
                    "damaged_file",
                    f"{self.name} has a list of tensors of more than {_MOST_STEPS:,} steps. "
                    "Save the model with save_pretrained, as safetensors.",
                )
        self._stream.seek(start)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
        raise PermanentError(
            "unsafe_pickle",
            f"{self.name} holds more than weights: loading it would run {module}.{name}. Save "
            "the model with save_pretrained, as safetensors.",
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _, elements, *_ = saved
        if not is_shape([elements]):
            raise ValueError("a storage has no proper size")
        return self.storages.setdefault(key, _Storage(key, dtype, elements * ITEM_BYTES[dtype]))


async def read_pickle(file: SourceFile) -> dict[str, Stored]:
    """The tensors of a file that `torch.save` wrote, each proven to lie within it."""
    blocks = _Blocks(file.size)
    start = blocks.blocks[0] = await file.read(0, _BLOCK_BYTES)
    refuse_lfs_pointer(file.name, start)
    zipped = start.startswith(b"PK")
    parse = _parse_zip if zipped else _parse_legacy
    try:
        while True:
            try:
                state, offsets = await off_loop(lambda: parse(blocks, file.name))
                break
            except _MissingBlockError as missing:
                if len(blocks.blocks) * _BLOCK_BYTES > _MAX_PICKLE_BYTES:
                    raise damaged(file, "its list of tensors is far too long") from None
                [number] = missing.args
                blocks.blocks[number] = await file.read(number * _BLOCK_BYTES, _BLOCK_BYTES)
        if zipped:
            entries = await together(file.read(at, _ZIP_ENTRY.size) for at in offsets.values())
            for key, entry in zip(offsets, entries, strict=True):
                offsets[key] += _ZIP_ENTRY.size + sum(_ZIP_ENTRY.unpack(entry))
        views = {str(name): view for name, view in state.items() if isinstance(view, _View)}
        return {name: _locate(file, view, offsets) for name, view in views.items()}
    except ModelyardError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise damaged(file, "it is truncated, or is not a PyTorch state dict") from error


def _parse_zip(blocks: _Blocks, name: str) -> tuple[Any, dict[str, int]]:
    """The state dict, and where each storage's zip entry starts."""
    archive = zipfile.ZipFile(blocks)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise ValueError("torch.save does not compress")
    unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), name)
    state = unpickler.load()
    if any(entries[f"data/{key}"].file_size < size for key, _, size in unpickler.storages.values()):
        raise ValueError("a storage is larger than its entry")
    return state, {key: entries[f"data/{key}"].header_offset for key in unpickler.storages}


def _parse_legacy(blocks: _Blocks, name: str) -> tuple[Any, dict[str, int]]:
    """The state dict, and where each storage starts, in the format before PyTorch 1.6."""
    blocks.seek(0)
    for _ in ("magic number", "version", "system"):
        _Unpickler(blocks, name).load()
    unpickler = _Unpickler(blocks, name)
    state, keys = unpickler.load(), _Unpickler(blocks, name).load()
    offsets, end = {}, blocks.position
    for key in keys:
        offsets[key] = end + 8  # after its count of elements
        end = offsets[key] + unpickler.storages[key].nbytes
    return state, offsets


def _locate(file: SourceFile, view: _View, offsets: dict[str, int]) -> Stored:
    storage, start, shape, strides = view
    if not (is_shape(shape) and is_shape(strides) and is_shape([start])):
        raise ValueError("a tensor has no proper shape")
    in_order = 0 in shape or all(
        size == 1 or step == math.prod(shape[axis + 1 :])
        for axis, (size, step) in enumerate(zip(shape, strides, strict=True))
    )
    offset = offsets[storage.key] + start * ITEM_BYTES[storage.dtype]
    tensor = Stored(file, offset, storage.dtype, tuple(shape), None if in_order else tuple(strides))
    if tensor.span.stop > offsets[storage.key] + storage.nbytes:
        raise ValueError("a tensor reaches beyond its storage")
    if tensor.span.stop > file.size:
        raise truncated(file, tensor.span.stop)
    return tensor
