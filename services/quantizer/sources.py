"""Where a checkpoint's files come from, and the source that is a folder of this machine."""

import json
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelyard.documents import MOST_SAVED_BYTES, MOST_SAVED_VALUES, decode_text
from modelyard.errors import PermanentError, TemporaryError
from modelyard.schemas.checkpoint_files import (
    NESTED_PATTERNS,
    TEMPLATE_FOLDER,
    model_subfolders,
    subfolder_advice,
)
from modelyard.schemas.extent import check_extent
from modelyard.stores.integrity import hash_bytes, hash_file
from modelyard.system.folders import visible_paths
from modelyard.system.threads import off_loop

MAX_SMALL_FILE_BYTES = MOST_SAVED_BYTES
LFS_POINTER = b"version https://git-lfs"

_HASH_PIECE_BYTES = 64 << 20
_REMEMBERED_HASHES = 4096
# A write in the same tick of the file system's clock leaves the times as they were.
_COARSEST_TICK_NS = 2_000_000_000

_hashes: dict[tuple[int, ...], str] = {}


def worker_threads() -> int:
    """Past eight, threads only queue for the disk and the interpreter's lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


@dataclass(eq=False)
class SourceFile(ABC):
    name: str
    size: int
    path: Path | None
    """Where this machine has the file, if it does."""

    @abstractmethod
    async def read(self, offset: int, size: int) -> bytes:
        """A stretch of the file, cut short at its end."""

    @abstractmethod
    async def content_id(self) -> str:
        """Text that changes whenever the content does."""

    async def read_bulk(self, offset: int, size: int) -> bytes:
        """As `read`, for weights, which are not worth remembering."""
        return await self.read(offset, size)

    async def download(self, span: range, into: Path, advance: Callable[[int], None]) -> None:
        """Copy a stretch of a file that has no `path`, calling `advance` with each gain."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raise if the content may differ from what `content_id` described."""
        return

    async def read_whole(self) -> bytes:
        if self.size > MAX_SMALL_FILE_BYTES:
            raise PermanentError(
                "damaged_file", f"{self.name} is {self.size:,} bytes, far too large. Save it again."
            )
        data = await self.read(0, self.size)
        refuse_lfs_pointer(self.name, data)
        return data


@dataclass
class Source:
    """A repo's or folder's top-level files and named templates, to read inside `connected()`."""

    name: str
    revision: str | None
    files: dict[str, SourceFile]
    connected: Callable[[], AbstractAsyncContextManager[object]] = nullcontext
    subfolders: list[str] = field(default_factory=list)
    """Those with an adapter or a checkpoint of their own, which are not read."""
    is_public: bool = False
    """Whether the Hub shows its name to anyone."""

    def is_same(self, other: "Source") -> bool:
        return (self.name, self.revision) == (other.name, other.revision)

    def unused_subfolders(self, base: "Source") -> list[str]:
        """A note on them, if there are any. An adapter's `base` may be one, and is used."""
        unused = [name for name in self.subfolders if f"{self.name}/{name}" != base.name]
        return [subfolder_advice(unused, self.name if self.revision else None)] if unused else []


@dataclass(eq=False)
class LocalFile(SourceFile):
    path: Path
    stamp: tuple[int, ...] = field(kw_only=True)

    async def read(self, offset: int, size: int) -> bytes:
        return await off_loop(lambda: read_stretch(self.path, offset, size))

    async def content_id(self) -> str:
        if known := _hashes.get(self.stamp):
            return known
        settled = time.time_ns() - self.stamp[-1] > _COARSEST_TICK_NS
        stop = threading.Event()
        content_id = await off_loop(lambda: self._hash(stop), stop)
        if settled:
            if len(_hashes) >= _REMEMBERED_HASHES:
                del _hashes[next(iter(_hashes))]
            _hashes[self.stamp] = content_id
        return content_id

    def check_unchanged(self) -> None:
        with reading(self.path):
            if _stamp(self.path.stat()) != self.stamp:
                raise TemporaryError(
                    "source_changed",
                    f"{self.path} changed while it was being read. Try again once it is saved.",
                )

    def _hash(self, stop: threading.Event) -> str:
        def hash_piece(start: int) -> str:
            return hash_file(self.path, stop, range(start, start + _HASH_PIECE_BYTES))

        with reading(self.path), ThreadPoolExecutor(worker_threads()) as pool:
            pieces = list(pool.map(hash_piece, range(0, self.size, _HASH_PIECE_BYTES)))
        self.check_unchanged()
        return hash_bytes("".join(pieces).encode())


def open_folder(name: str) -> Source:
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
    if not folder.is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        raise PermanentError("no_such_model", f"{folder} {cause}. Give the model's folder.")
    with reading(folder):
        paths = sorted([*folder.iterdir(), *folder.glob(f"{TEMPLATE_FOLDER}*.jinja")])
        found = {str(path.relative_to(folder)): path.stat() for path in paths if path.is_file()}
    files: dict[str, SourceFile] = {
        name: LocalFile(name, status.st_size, folder / name, stamp=_stamp(status))
        for name, status in found.items()
    }
    nested = visible_paths(folder, NESTED_PATTERNS)
    return Source(str(folder), None, files, subfolders=model_subfolders(nested))


def read_stretch(path: Path, offset: int, size: int) -> bytes:
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    left = memoryview(data).cast("B")
    while left:
        count = os.pwrite(descriptor, left, offset)
        left, offset = left[count:], offset + count


def parse_json(name: str, data: bytes) -> dict[str, Any]:
    try:
        text = decode_text(data)
        check_extent(text, MOST_SAVED_VALUES)
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PermanentError(
            "damaged_file", f"{name} is not valid JSON ({error}). Correct it or save it again."
        ) from error
    if not isinstance(document, dict):
        raise PermanentError("damaged_file", f"{name} should hold a JSON object. Save it again.")
    return document


def dump_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise PermanentError(
            "lfs_pointer",
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or upload "
            "the real file.",
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PermanentError(
            "unreadable_source", f"Cannot read {path}: {error.strerror}. Make it readable."
        ) from error


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Any write moves the last of these, the change time, which no program can set back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
