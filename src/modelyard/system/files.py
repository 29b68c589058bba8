"""Writes files so that a reader, even after a power cut, sees the old content or the new."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """An empty file to fill. When the block ends, it is on the disk under the name `path`."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        partial.touch(mode, exist_ok=False)
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_private(path: Path, text: str) -> None:
    with replacing(path, 0o600) as partial:
        partial.write_text(text, encoding="utf-8")


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """With those above it. A synced file is lost with a folder whose own name is not synced."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    """Wait until the disk has a file's content, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
