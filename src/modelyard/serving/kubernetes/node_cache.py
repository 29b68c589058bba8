"""Artifacts that are kept on a node, for its next pods. Several pods may use it at once."""

import contextlib
import errno
import re
import shutil
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from filelock import AsyncFileLock, FileLock, Timeout

from modelyard.stores import ArtifactStore
from modelyard.system.threads import off_loop

_FORMAT = "modelyard-v1"
# With its size in its name, an entry counts in full while it is still being filled.
_ENTRY = re.compile(r"(?P<installation>[^.]+)\.(?P<key>.+)\.(?P<size>\d+)")


class NodeCache:
    """Holds at most `limit` bytes, and drops what was used longest ago."""

    def __init__(self, folder: Path, limit: int, installation: str) -> None:
        self._root = folder / _FORMAT
        self._limit = limit
        self._installation = installation

    @contextlib.asynccontextmanager
    async def entry(self, store: ArtifactStore, key: str, size: int) -> AsyncIterator[Path]:
        """The artifact's folder, which no other pod touches meanwhile. OSError without room."""
        entry = self._root / f"{self._installation}.{key}.{size}"
        await off_loop(partial(self._root.mkdir, mode=0o700, exist_ok=True))
        await self._drop_deleted(store)
        async with AsyncFileLock(self._lock_of(entry)):
            await off_loop(partial(self._make_room, entry, size))
            try:
                yield entry
            except OSError:  # most likely the disk is full, and the pod needs it more
                await off_loop(partial(shutil.rmtree, entry, ignore_errors=True))
                raise

    async def _drop_deleted(self, store: ArtifactStore) -> None:
        for entry, named in (await off_loop(self._entries)).items():
            if named["installation"] == self._installation and not await store.files(named["key"]):
                await off_loop(partial(self._drop, entry))

    def _make_room(self, entry: Path, size: int) -> None:
        if size > self._limit:
            raise OSError(errno.ENOSPC, "the artifact is larger than node_cache_bytes")
        with FileLock(self._lock_of(self._root)):
            others = {
                it: int(named["size"]) for it, named in self._entries().items() if it != entry
            }
            over = sum(others.values()) + size - self._limit
            for other in sorted(others, key=_last_used):
                if over > 0 and self._drop(other):
                    over -= others[other]
            if over > 0:
                raise OSError(errno.ENOSPC, "other pods are using all of node_cache_bytes")
            entry.mkdir(exist_ok=True)
            entry.touch()

    def _drop(self, entry: Path) -> bool:
        """Unless a pod is using it."""
        with contextlib.suppress(Timeout), FileLock(self._lock_of(entry), timeout=0):
            shutil.rmtree(entry, ignore_errors=True)
        return not entry.exists()

    def _entries(self) -> dict[Path, re.Match[str]]:
        return {it: named for it in self._root.iterdir() if (named := _ENTRY.fullmatch(it.name))}

    def _lock_of(self, folder: Path) -> Path:
        return self._root / "locks" / f"{folder.name}.lock"


def _last_used(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except FileNotFoundError:  # another pod has just dropped it
        return 0
