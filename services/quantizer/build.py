"""Builds a planned artifact: downloading, quantizing and storing shards at the same time."""

import asyncio
import contextlib
import importlib
import shutil
import statistics
import threading
import uuid
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import MANIFEST_NAME, Fidelity, Manifest, StoredFile
from modelyard.services.quantizer.devices import Device, pick_device, working_on
from modelyard.services.quantizer.factors import Stacks, read_factors
from modelyard.services.quantizer.journal import JOURNAL_NAME, StoredShards, resume
from modelyard.services.quantizer.plan import Plan
from modelyard.services.quantizer.shards import INDEX_NAME, Shard, ShardWriter, divide, make_index
from modelyard.services.quantizer.sources import dump_json, hash_bytes, hash_file
from modelyard.stores import ArtifactStore
from modelyard.stores.manifests import write_manifest
from modelyard.system.disk import using_folder
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

# Per leg: one shard being filled, and one being drained by the next leg.
_SHARDS_IN_FLIGHT = 2

Progress = Callable[[int, int], None]
LayerProgress = Callable[[str, int, int], None]


async def build_artifact(
    plan: Plan,
    store: ArtifactStore,
    key: str,
    *,
    device: Device = "auto",
    verify: bool | None = None,
    progress: Progress | None = None,
    on_layer: LayerProgress | None = None,
) -> Manifest:
    """Build the artifact under `key`, going on from the shards that an earlier job stored.

    `verify` measures KL against the original; None means only for w4a16. `progress` gets the
    source bytes done and their total, on the event loop. While a plan is calibrated, `on_layer`
    gets what is being done there too, with the steps of that done and their total.
    """
    # Rounding alone is as fast as the disk on any device.
    picked = await off_loop(lambda: pick_device(device, gains_from_gpu=plan.merges))
    shards = await off_loop(lambda: divide(plan.weights))
    async with workplace(plan, store, key) as scratch:
        journal = await resume(plan, store, key, shards, picked)
        left = [shard for shard in shards if shard.name not in journal.files]
        await off_loop(lambda: check_disk(_disk_needed(left, store.uri(key)), scratch))
        meter = _Meter(plan.source_bytes, left, progress)
        async with working_on(picked):
            await _Pipeline(store, key, scratch, picked, journal, meter).run(left)

        small_files = dict(plan.small_files)
        if len(shards) > 1:
            small_files[INDEX_NAME] = await off_loop(lambda: dump_json(make_index(shards)))
        files = journal.files | await write_small_files(store, key, small_files)
        for stale in (await store.files(key)).keys() - {*files, JOURNAL_NAME, MANIFEST_NAME}:
            await store.remove(key, stale)
        done = {"merge": plan.merges, "round": bool(journal.errors)}
        manifest = Manifest(
            digest=plan.digest,
            scheme=plan.scheme,
            model=plan.model,
            files=dict(sorted(files.items())),
            fidelity=_fidelity(journal.errors),
            relative_errors=dict(sorted(journal.errors.items())),
            notes=plan.notes,
            devices={work: picked for work in done if done[work]},
            base_model=plan.hub_base,
        )
        if verifies(plan, verify):
            manifest = await _verified(plan, store, key, manifest, scratch, device)
    await write_manifest(store, key, manifest)
    await store.remove(key, JOURNAL_NAME)
    return manifest


async def write_small_files(
    store: ArtifactStore, key: str, files: dict[str, bytes]
) -> dict[str, StoredFile]:
    for name, data in files.items():
        await store.write(key, name, data)
    return {
        name: StoredFile(bytes=len(data), hash=hash_bytes(data)) for name, data in files.items()
    }


def verifies(plan: Plan, verify: bool | None) -> bool:
    return plan.scheme == "w4a16" if verify is None else verify


def lacks_kl(manifest: Manifest) -> bool:
    """An artifact in which nothing was quantized has none to measure."""
    return manifest.fidelity.kl is None and bool(manifest.relative_errors)


async def ensure_verified(
    plan: Plan, store: ArtifactStore, key: str, manifest: Manifest, *, device: Device = "auto"
) -> Manifest:
    """The manifest of a finished artifact, with KL measured and stored if it was not yet."""
    if not lacks_kl(manifest):
        return manifest
    async with workplace(plan, store, key) as scratch:
        manifest = await _verified(plan, store, key, manifest, scratch, device)
    await write_manifest(store, key, manifest)
    return manifest


class _Meter:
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


class _Pipeline:
    """Three legs, each taking the shards in order. A leg waits when it is too far ahead."""

    def __init__(
        self,
        store: ArtifactStore,
        key: str,
        scratch: Path,
        device: str,
        journal: StoredShards,
        meter: _Meter,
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
            await self._store.write(
                self._key, JOURNAL_NAME, self._journal.model_dump_json().encode()
            )


@contextlib.asynccontextmanager
async def workplace(plan: Plan, store: ArtifactStore, key: str) -> AsyncIterator[Path]:
    """An empty scratch folder, with the plan's sources connected."""
    root = store.scratch(key)
    # Of this job alone: a stalled twin that wakes must not write into this job's files.
    scratch = root / uuid.uuid4().hex
    try:
        with using_folder(root.parent):
            await off_loop(lambda: shutil.rmtree(root, ignore_errors=True))
            await off_loop(lambda: scratch.mkdir(parents=True))
            async with contextlib.AsyncExitStack() as stack:
                for source in plan.sources:
                    await stack.enter_async_context(source.connected())
                yield scratch
    finally:
        await off_loop(lambda: _remove_scratch(scratch))


def _remove_scratch(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):
        scratch.parent.rmdir()


def _disk_needed(shards: list[Shard], uri: str) -> int:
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


def _fidelity(errors: dict[str, float]) -> Fidelity:
    if not errors:
        return Fidelity()
    worst = max(sorted(errors), key=errors.__getitem__)
    return Fidelity(
        mean_relative_error=statistics.fmean(errors.values()),
        worst_relative_error=errors[worst],
        worst_tensor=worst,
    )


async def _verified(
    plan: Plan, store: ArtifactStore, key: str, manifest: Manifest, scratch: Path, device: Device
) -> Manifest:
    if not manifest.relative_errors:
        return manifest
    picked = await off_loop(lambda: pick_device(device, gains_from_gpu=True))
    await off_loop(lambda: importlib.import_module(f"{__package__}.verify"))
    from modelyard.services.quantizer.verify import compare

    kl, agreement = await compare(plan, await store.fetch(key, scratch / "artifact"), picked)
    fidelity = manifest.fidelity.model_copy(update={"kl": kl, "top1_agreement": agreement})
    devices = manifest.devices | {"verify": picked}
    return manifest.model_copy(update={"fidelity": fidelity, "devices": devices})
