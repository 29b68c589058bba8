"""Builds a planned artifact: its shards, plain or calibrated, its small files and its manifest."""

import contextlib
import importlib
import shutil
import statistics
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

from modelyard.schemas.artifact import MANIFEST_NAME, Fidelity, Manifest, StoredFile
from modelyard.services.quantizer.devices import Device, pick_device, working_on
from modelyard.services.quantizer.journal import JOURNAL_NAME, StoredShards, resume
from modelyard.services.quantizer.pipeline import (
    LayerProgress,
    Meter,
    Pipeline,
    Progress,
    check_disk,
    disk_needed,
)
from modelyard.services.quantizer.plan import Plan
from modelyard.services.quantizer.shards import INDEX_NAME, Shard, divide, make_index
from modelyard.services.quantizer.sources import dump_json
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import hash_bytes
from modelyard.stores.manifests import write_manifest
from modelyard.system.disk import using_folder
from modelyard.system.files import make_folder
from modelyard.system.threads import off_loop


async def build_artifact(
    plan: Plan,
    store: ArtifactStore,
    key: str,
    *,
    device: Device = "auto",
    verify: bool | None = None,
    progress: Progress | None = None,
    on_layer: LayerProgress | None = None,
    had: str | None = None,
) -> Manifest:
    """Build the artifact under `key`, going on from the shards that an earlier job stored.

    `verify` measures KL against the original; None means only for w4a16. `progress` gets the
    source bytes done and their total, on the event loop. While a plan is calibrated, `on_layer`
    gets what is being done there too, with the steps of that done and their total. `had` is as for
    `write_manifest`.
    """
    calibrates = plan.calibration is not None
    # Rounding alone is as fast as the disk on any device.
    picked = await off_loop(lambda: pick_device(device, gains_from_gpu=plan.merges or calibrates))
    async with workplace(plan, store, key) as scratch:
        if calibrates:
            await off_loop(lambda: importlib.import_module(f"{__package__}.calibration.job"))
            from modelyard.services.quantizer.calibration.job import CalibrationJob

            job = CalibrationJob(plan, store, key, scratch, picked, progress, on_layer)
            shards, journal = await job.run()
        else:
            shards, journal = await _round(plan, store, key, scratch, picked, progress)

        small_files = dict(plan.small_files)
        if len(shards) > 1:
            small_files[INDEX_NAME] = await off_loop(lambda: dump_json(make_index(shards)))
        files = journal.files | await write_small_files(store, key, small_files)
        for stale in (await store.files(key)).keys() - {*files, JOURNAL_NAME, MANIFEST_NAME}:
            await store.remove(key, stale)
        done = {"merge": plan.merges, "calibrate" if calibrates else "round": bool(journal.errors)}
        manifest = Manifest(
            digest=plan.digest,
            scheme=plan.scheme,
            model=plan.model,
            files=dict(sorted(files.items())),
            fidelity=_fidelity(journal.errors),
            relative_errors=dict(sorted(journal.errors.items())),
            notes=plan.notes + journal.notes,
            devices={work: picked for work in done if done[work]},
            base_model=plan.hub_base,
            calibration=plan.calibration.recorded if plan.calibration else None,
        )
        if verifies(plan, verify):
            manifest = await _verified(plan, store, key, manifest, scratch, device)
    await write_manifest(store, key, manifest, had)
    await store.remove(key, JOURNAL_NAME)
    return manifest


async def _round(
    plan: Plan,
    store: ArtifactStore,
    key: str,
    scratch: Path,
    device: str,
    progress: Progress | None,
) -> tuple[list[Shard], StoredShards]:
    shards = await off_loop(lambda: divide(plan.weights))
    journal = await resume(plan, store, key, shards, device)
    left = [shard for shard in shards if shard.name not in journal.files]
    await off_loop(lambda: check_disk(disk_needed(left, store.uri(key)), scratch))
    meter = Meter(plan.source_bytes, left, progress)
    async with working_on(device):
        await Pipeline(store, key, scratch, device, journal, meter).run(left)
    return shards, journal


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


@contextlib.asynccontextmanager
async def workplace(plan: Plan, store: ArtifactStore, key: str) -> AsyncIterator[Path]:
    """An empty scratch folder, with the plan's sources connected."""
    root = store.scratch(key)
    # Of this job alone: a stalled twin that wakes must not write into this job's files.
    scratch = root / uuid.uuid4().hex
    try:
        with using_folder(root.parent):
            await off_loop(lambda: shutil.rmtree(root, ignore_errors=True))
            await off_loop(lambda: make_folder(scratch))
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
