"""Loads adapters by name as requests ask for them, and keeps those that were used last."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelyard.services.predictor.adapters import Adapter, Form
from modelyard.services.predictor.adapters.files import CONFIG, WEIGHTS, AdapterFiles
from modelyard.services.predictor.models import LanguageModel
from modelyard.services.predictor.options import Options
from modelyard.services.predictor.protocol import RequestError

_POLL_SECONDS = 0.02

Stamp = tuple[tuple[int, int, int] | None, ...]


@dataclass(eq=False)
class _Entry:
    name: str
    stamp: Stamp
    adapter: Adapter
    users: int = 0
    is_stale: bool = False
    used_at: float = field(default_factory=time.monotonic)


class Shelf:
    """Belongs to the event loop. `is_running` says whether the engine still has a job on one."""

    def __init__(
        self, model: LanguageModel[Any], options: Options, is_running: Callable[[Adapter], bool]
    ) -> None:
        self._arena, self._targets = model.arena, model.targets
        self._options, self._is_running = options, is_running
        self._entries: list[_Entry] = []
        self._loading = asyncio.Lock()
        self._is_full = False
        self.waiting = 0

    @contextlib.asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Adapter | None]:
        """Keep the adapter of this name loaded meanwhile. None means that there is none."""
        if not (entry := await self._take(name)):
            yield None
            return
        try:
            yield entry.adapter
        finally:
            entry.users -= 1
            entry.used_at = time.monotonic()

    async def sweep(self) -> list[str]:
        """Free the adapters whose files have gone or changed, and return the others' names."""
        if not (entries := list(self._entries)):
            return []
        stamps = await asyncio.to_thread(lambda: [self._stamp(each.name) for each in entries])
        for entry, stamp in zip(entries, stamps, strict=True):
            entry.is_stale |= stamp != entry.stamp
        for entry in self._idle():
            if entry.is_stale:
                self._free(entry)
        return [entry.name for entry in self._entries if not entry.is_stale]

    async def _take(self, name: str) -> _Entry | None:
        if not (stamp := await asyncio.to_thread(self._stamp, name)):
            return None
        # While one waits for room, requests queue behind it, or a busy adapter would never leave.
        entry = None if self._is_full else self._find(name, stamp)
        if entry:
            entry.users += 1
            return entry
        if self.waiting >= (limit := self._options.max_queued_requests):
            raise RequestError(429, f"The queue of {limit} requests is full. Try again later.")
        self.waiting += 1
        try:
            async with self._loading:
                entry = self._find(name, stamp) or await self._load(name, stamp)
        finally:
            self.waiting -= 1
        entry.users += 1
        return entry

    def _find(self, name: str, stamp: Stamp) -> _Entry | None:
        fresh = (entry for entry in self._entries if not entry.is_stale)
        return next((each for each in fresh if (each.name, each.stamp) == (name, stamp)), None)

    async def _load(self, name: str, stamp: Stamp) -> _Entry:
        rank = self._options.max_lora_rank
        files = await asyncio.to_thread(AdapterFiles, self._folder(name), self._targets, rank)
        adapter = await self._make_room(files.form)
        reading = asyncio.create_task(
            asyncio.to_thread(lambda: files.read_into(self._arena.factors(adapter)))
        )
        try:
            await asyncio.shield(reading)
        finally:
            # A caller who leaves cannot stop the thread, and others may want what it reads.
            while not reading.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([reading])
            if reading.exception():
                self._arena.free(adapter)
            else:
                self._entries.append(_Entry(name, stamp, adapter))
        return self._entries[-1]

    async def _make_room(self, form: Form) -> Adapter:
        try:
            while not (adapter := self._arena.claim(form)):
                if idle := self._idle():
                    self._free(min(idle, key=lambda each: (not each.is_stale, each.used_at)))
                else:
                    self._is_full = True
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._is_full = False
        return adapter

    def _idle(self) -> list[_Entry]:
        return [e for e in self._entries if not e.users and not self._is_running(e.adapter)]

    def _free(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._arena.free(entry.adapter)

    def _folder(self, name: str) -> Path:
        return Path(self._options.adapters or "", name)

    def _stamp(self, name: str) -> Stamp | None:
        """What tells one version of an adapter's files from another. None if it has no folder."""
        is_plain = not name.startswith(".") and os.sep not in name
        if not (self._options.adapters and is_plain and os.path.isdir(self._folder(name))):  # noqa: PTH112 - Path.is_dir raises at a long name
            return None
        return tuple(_file_stamp(self._folder(name) / file) for file in (CONFIG, WEIGHTS))


def _file_stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
