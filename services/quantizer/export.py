"""Builds an artifact in a folder of the user's choice, harming nothing that is there."""

import contextlib
import itertools
import shutil
from pathlib import Path

from modelyard.errors import BlockedError, PermanentError
from modelyard.schemas.artifact import MANIFEST_NAME, Manifest
from modelyard.services.quantizer.build import build_artifact, ensure_verified, verifies
from modelyard.services.quantizer.devices import Device
from modelyard.services.quantizer.finished import finished_artifact
from modelyard.services.quantizer.pipeline import LayerProgress, Progress
from modelyard.services.quantizer.plan import Plan
from modelyard.stores.folder import FolderStore
from modelyard.system.files import sync
from modelyard.system.threads import off_loop

# Inside the folder, which may be a mount with no room beside it.
STAGING_NAME = ".modelyard-partial"


async def export(
    plan: Plan,
    out: Path,
    *,
    device: Device,
    verify: bool | None,
    progress: Progress,
    on_layer: LayerProgress | None = None,
) -> Manifest:
    """Fill `out`, which must be new, empty, or this very artifact already.

    A refused model leaves nothing. An interrupted job leaves hidden shards for the next to use.
    """
    out = await off_loop(out.resolve)
    if await off_loop(lambda: is_occupied(out)):
        reused = await _reuse(plan, out, device, verify)
        # Other sources give the same bytes, but only the manifest knows how a calibration went.
        notes = [*plan.notes, *reused.notes] if plan.calibration else plan.notes
        return reused.model_copy(update={"notes": list(dict.fromkeys(notes))})
    created = await off_loop(lambda: absent_folders(out))
    staging = out / STAGING_NAME
    try:
        manifest = await build_artifact(
            plan,
            FolderStore(staging),
            "artifact",
            device=device,
            verify=verify,
            progress=progress,
            on_layer=on_layer,
        )
    except (PermanentError, BlockedError):
        await off_loop(lambda: remove_staging(staging, created))
        raise
    await off_loop(lambda: _publish(staging / "artifact", out, manifest))
    return manifest


async def _reuse(plan: Plan, out: Path, device: Device, verify: bool | None) -> Manifest:
    async def refuse(damage: str) -> None:
        cure = "It may have been edited, so it is left alone. Remove it, or give another folder."
        raise PermanentError("out_not_empty", f"{damage} {cure}")

    store = FolderStore(out.parent)
    manifest = await finished_artifact(store, out.name, on_damage=refuse)
    if manifest is None or manifest.digest != plan.digest:
        raise PermanentError(
            "out_not_empty",
            f"{out} already holds other files, which modelyard will not overwrite. Give a new or "
            "empty folder.",
        )
    if verifies(plan, verify):
        return await ensure_verified(plan, store, out.name, manifest, device=device)
    return manifest


def is_occupied(out: Path) -> bool:
    try:
        return any(path.name[0] != "." and path.name != "lost+found" for path in out.iterdir())
    except FileNotFoundError:
        return False
    except OSError as error:
        raise PermanentError(
            "out_unusable", f"Cannot use {out}: {error.strerror}. Give a new or empty folder."
        ) from error


def absent_folders(out: Path) -> list[Path]:
    return list(itertools.takewhile(lambda folder: not folder.exists(), [out, *out.parents]))


def _publish(built: Path, out: Path, manifest: Manifest) -> None:
    for names in (manifest.files, [MANIFEST_NAME]):
        for name in names:
            (built / name).rename(out / name)
        sync(out)
    shutil.rmtree(built.parent)


def remove_staging(staging: Path, created: list[Path]) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    with contextlib.suppress(OSError):
        for folder in created:
            folder.rmdir()
