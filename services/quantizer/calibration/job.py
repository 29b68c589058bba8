"""Builds a calibrated artifact's shards: one for each decoder layer, stored as it is finished."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from modelyard.errors import ModelyardError, PermanentError
from modelyard.services.quantizer.calibration import CALIBRATING, FETCHING, WRITING
from modelyard.services.quantizer.calibration.walk import Walk
from modelyard.services.quantizer.devices import working_on
from modelyard.services.quantizer.headers import read_header
from modelyard.services.quantizer.journal import StoredShards, resume
from modelyard.services.quantizer.pipeline import (
    LayerProgress,
    Meter,
    Pipeline,
    Progress,
    check_disk,
    describe_file,
    disk_needed,
)
from modelyard.services.quantizer.plan import Plan
from modelyard.services.quantizer.shards import Shard, divide, numbered
from modelyard.services.quantizer.sources import open_folder
from modelyard.services.quantizer.weights import Weight
from modelyard.stores import ArtifactStore
from modelyard.stores.folder import FolderStore
from modelyard.system.tasks import uninterrupted
from modelyard.system.threads import off_loop

T = TypeVar("T")

_COPY = "source"


def streams_name(layers: int) -> str:
    """The file from which a job goes on once so many layers are done."""
    return f"modelyard-streams-v1-{layers}.bin"


class CalibrationJob:
    def __init__(
        self,
        plan: Plan,
        store: ArtifactStore,
        key: str,
        scratch: Path,
        device: str,
        progress: Progress | None,
        on_layer: LayerProgress | None,
    ) -> None:
        self._plan, self._store, self._key, self._scratch = plan, store, key, scratch
        self._device, self._progress = device, progress
        self._tell = on_layer or (lambda *_: None)
        # Always the same one, since malloc keeps the memory that each thread has freed apart.
        self._thread = ThreadPoolExecutor(1, "calibrate")

    async def run(self) -> tuple[list[Shard], StoredShards]:
        async with working_on(self._device):
            try:
                return await self._build()
            finally:
                self._thread.shutdown(wait=False)
                vars(self).pop("_walk", None)  # so that a GPU gets its memory back

    async def _build(self) -> tuple[list[Shard], StoredShards]:
        plan, store, key = self._plan, self._store, self._key
        self._walk = await off_loop(lambda: Walk(plan, self._device))
        layers, rest = await off_loop(lambda: self._walk.model.by_layer(plan.weights))
        shards = numbered(layers + [shard.weights for shard in divide(rest)])
        journal = await self._resume(shards, len(layers))
        left = [shard for shard in shards if shard.name not in journal.files]
        if not left:
            return shards, journal

        local = await self._fetch(disk_needed(left, store.uri(key)) + self._walk.disk_bytes())
        count = len(layers) - (journal.layers or 0)
        copied = [Shard(shard.name, [local[w.name] for w in shard.weights]) for shard in left]
        # The pipeline reads a shard from one file, and the copies may have parted one.
        rest_left = zip(copied[count:], left[count:], strict=True)
        left = copied[:count] + [copy if copy.is_of_one_file else own for copy, own in rest_left]
        meter = Meter(plan.source_bytes, left, self._progress)
        if count:
            await self._work(lambda: self._walk.open(list(local.values())))
            await self._start(journal)
            for shard in left[:count]:
                await self._calibrate(shard, journal, len(layers))
                meter.quantized(shard, shard.source_bytes)
            self._tell(CALIBRATING, len(layers), len(layers))
        await Pipeline(store, key, self._scratch, self._device, journal, meter).run(left[count:])
        return shards, journal

    async def _resume(self, shards: list[Shard], layers: int) -> StoredShards:
        """A layer rests on all before it, so with anything missing the job starts again."""
        journal = await resume(self._plan, self._store, self._key, shards, self._device)
        done = journal.layers or 0
        is_whole = all(shard.name in journal.files for shard in shards[:done])
        can_go_on = streams_name(done) in await self._store.files(self._key)
        if is_whole and (done == layers or (can_go_on and journal.layers is not None)):
            return journal
        return StoredShards(digest=self._plan.digest, device=self._device)

    async def _fetch(self, other_bytes: int) -> dict[str, Weight]:
        """Every weight, merged, in a local file: writing text reads each of them many times."""
        plan, folder = self._plan, self._scratch / _COPY
        away = [w for w in plan.weights if w.delta or w.stored.strides or not w.stored.file.path]
        shards = divide([replace(weight, encoding=None) for weight in away])
        needed = other_bytes + disk_needed(shards, folder.as_uri())
        await off_loop(lambda: check_disk(needed, self._scratch))
        local = {weight.name: weight for weight in plan.weights}
        if not away:
            return local
        total = sum(shard.source_bytes for shard in shards)
        meter = Meter(total, shards, partial(self._tell, FETCHING))
        copies, unkept = FolderStore(self._scratch), StoredShards(digest=plan.digest)
        await Pipeline(copies, _COPY, self._scratch, self._device, unkept, meter).run(shards)
        files = (await off_loop(lambda: open_folder(str(folder)))).files
        for shard in shards:
            for name, stored in (await read_header(files[shard.name])).items():
                local[name] = Weight(name, stored, encoding=local[name].encoding)
        return local

    async def _start(self, journal: StoredShards) -> None:
        if journal.layers is not None:
            chunks = self._store.stream(self._key, streams_name(journal.layers), 0)
            saved = b"".join([chunk async for chunk in chunks])
            await self._work(lambda: self._walk.restore(saved))
            return
        loop = asyncio.get_running_loop()

        def advance(done: int, total: int) -> None:
            loop.call_soon_threadsafe(self._tell, WRITING, done, total)

        journal.text_notes = await self._work(lambda: self._walk.begin(self._scratch, advance))
        await self._record(journal, 0)

    async def _calibrate(self, shard: Shard, journal: StoredShards, layers: int) -> None:
        index, file = journal.layers or 0, self._scratch / shard.name
        self._tell(CALIBRATING, index, layers)
        outcome = await self._work(lambda: self._walk.step(index, file))
        for source in {weight.stored.file for weight in shard.weights}:
            await off_loop(source.check_unchanged)
        journal.files[shard.name] = await describe_file(file)
        journal.errors |= outcome.errors
        journal.plain += outcome.plain
        journal.unsmoothed += outcome.unsmoothed
        await self._store.move_in(self._key, shard.name, file)
        await self._record(journal, index + 1)
        await self._store.remove(self._key, streams_name(index))

    async def _record(self, journal: StoredShards, layers: int) -> None:
        file = self._scratch / streams_name(layers)
        await off_loop(lambda: self._walk.save(file))
        await self._store.move_in(self._key, file.name, file)
        journal.layers = layers
        await journal.write(self._store, self._key)

    async def _work(self, work: Callable[[], T]) -> T:
        try:
            async with working_on(self._device):  # which tells a full GPU from a broken model
                working = asyncio.get_running_loop().run_in_executor(self._thread, work)
                return await uninterrupted(working, self._walk.model.stop.set)
        except (ModelyardError, OSError):
            raise
        except Exception as error:
            raise PermanentError(
                "cannot_calibrate",
                f"The model could not be run to calibrate it: {error}. Check that it runs in "
                "transformers, or turn calibrate off.",
            ) from error
