"""Downloads, quantizes and stores shards at the same time."""

import asyncio
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import StoredFile
from modelyard.services.quantizer.factors import Stacks, read_factors
from modelyard.services.quantizer.journal import StoredShards
from modelyard.services.quantizer.shards import Shard, ShardWriter
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import hash_file
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

# Per leg: one shard being filled, and one being drained by the next leg.
_SHARDS_IN_FLIGHT = 2

Progress = Callable[[int, int], None]
LayerProgress = Callable[[str, int, int], None]


class Meter:
    """Counts a downloaded shard half on its way in and half as it is quantized."""

    def __init__(self, total: int, left: list[Shard], progress: Progress | None) -> None:
        self._total, self._progress = total, progress
        self._done: dict[str, float] = {shard.name: 0.0 for shard in left}
        self._resumed = total - sum(shard.source_bytes for shard in left)
        self._report()

    def downloaded(self, shard: Shard, count: int) -> None:
        self._done[shard.name] += count / len(shard.span) * shard.source_bytes / 2
        self._report()

    def quantized(self, shard: Shard, count: int) -> None:
        self._done[shard.name] += count if shard.file.path else count / 2
        self._report()

    def _report(self) -> None:
        if self._progress:
            done = self._resumed + round(sum(self._done.values()))
            self._progress(min(done, self._total), self._total)


class Pipeline:
    """Three legs, each taking the shards in order. A leg waits when it is too far ahead."""

    def __init__(
        self,
        store: ArtifactStore,
        key: str,
        scratch: Path,
        device: str,
        journal: StoredShards,
        meter: Meter,
    ) -> None:
        self._store, self._key, self._scratch = store, key, scratch
        self._device, self._journal, self._meter = device, journal, meter
        self._downloaded: asyncio.Queue[tuple[Path, int]] = asyncio.Queue()
        self._quantized: asyncio.Queue[dict[str, float]] = asyncio.Queue()
        self._room_for_sources = asyncio.Semaphore(_SHARDS_IN_FLIGHT)
        self._room_for_outputs = asyncio.Semaphore(_SHARDS_IN_FLIGHT)

    async def run(self, shards: list[Shard]) -> None:
        await together([self._download(shards), self._quantize(shards), self._keep(shards)])

    async def _download(self, shards: list[Shard]) -> None:
        for shard in shards:
            await self._room_for_sources.acquire()
            self._downloaded.put_nowait(await self._download_one(shard))

    async def _download_one(self, shard: Shard) -> tuple[Path, int]:
        """A local file with the shard's source, and the source offset at which it starts."""
        if shard.file.path:
            return shard.file.path, 0
        copy = self._scratch / f"{shard.name}.source"
        await shard.file.download(shard.span, copy, lambda n: self._meter.downloaded(shard, n))
        return copy, shard.span.start

    async def _quantize(self, shards: list[Shard]) -> None:
        for shard in shards:
            source, origin = await self._downloaded.get()
            await self._room_for_outputs.acquire()
            self._quantized.put_nowait(await self._quantize_one(shard, source, origin))
            if source != shard.file.path:
                await off_loop(source.unlink)
            self._room_for_sources.release()

    async def _quantize_one(self, shard: Shard, source: Path, origin: int) -> dict[str, float]:
        loop, stop = asyncio.get_running_loop(), threading.Event()

        def advance(count: int) -> None:
            loop.call_soon_threadsafe(self._meter.quantized, shard, count)

        stacks = Stacks()
        changed = {weight.name: weight for weight in shard.weights if weight.delta}
        read = await together(read_factors(weight, stacks) for weight in changed.values())
        factors = dict(zip(changed, read, strict=True))
        writer = ShardWriter(shard, factors, self._device, stop, advance)
        return await off_loop(
            lambda: writer.write(source, origin, self._scratch / shard.name), stop
        )

    async def _keep(self, shards: list[Shard]) -> None:
        for shard in shards:
            errors = await self._quantized.get()
            file = self._scratch / shard.name
            self._journal.files[shard.name] = await describe_file(file)
            self._journal.errors |= errors
            await self._store.move_in(self._key, shard.name, file)
            self._room_for_outputs.release()
            await self._journal.write(self._store, self._key)


def disk_needed(shards: list[Shard], uri: str) -> int:
    downloads = sorted(len(shard.span) for shard in shards if shard.file.path is None)
    outputs = sorted(shard.output_bytes for shard in shards)
    stays_here = uri.startswith("file:")
    needed = sum(downloads[-_SHARDS_IN_FLIGHT:])
    return needed + sum(outputs if stays_here else outputs[-_SHARDS_IN_FLIGHT:])


def check_disk(needed: int, scratch: Path) -> None:
    if needed > (free := shutil.disk_usage(scratch).free):
        raise PermanentError(
            "disk_full",
            f"This model needs {needed:,} bytes of disk in {scratch.parents[2]}, which has "
            f"{free:,} free. Free some space, or use a smaller model or scheme.",
        )


async def describe_file(file: Path) -> StoredFile:
    stop = threading.Event()
    return await off_loop(
        lambda: StoredFile(bytes=file.stat().st_size, hash=hash_file(file, stop)), stop
    )
