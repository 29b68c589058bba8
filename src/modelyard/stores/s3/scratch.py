"""Scratch space on a worker's own disk, which the deleter on another machine cannot reach."""

import fcntl
import shutil
import uuid
from pathlib import Path
from typing import IO


class Scratch:
    """Each process works in a folder of its own, and holds a lock beside it while it lives.

    So the next process to start knows which folders are orphans, however their owners ended.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._own = root / uuid.uuid4().hex
        self._lock: IO[str] | None = None

    def folder(self, key: str) -> Path:
        if self._lock is None:
            self._root.mkdir(parents=True, exist_ok=True)
            self._lock = _lock_of(self._own).open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._own.mkdir()  # only now, as a sweep looks at no lock that lacks a folder
        return self._own / key

    def remove(self, key: str) -> None:
        for folder in self._root.glob("*/"):
            shutil.rmtree(folder / key, ignore_errors=True)

    def sweep(self) -> None:
        for folder in self._root.glob("*/"):
            with _lock_of(folder).open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                _discard(folder)

    def close(self) -> None:
        if self._lock is not None:
            _discard(self._own)
            self._lock.close()


def _lock_of(folder: Path) -> Path:
    return folder.with_suffix(".lock")


def _discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _lock_of(folder).unlink(missing_ok=True)
