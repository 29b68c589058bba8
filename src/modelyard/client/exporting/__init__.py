"""Writes a submission as a folder to publish: weights, template, sampling and a model card."""

import contextlib
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from filelock import FileLock, Timeout

from modelyard.client.calibration_data import read_aloud
from modelyard.client.exporting.model_card import model_card
from modelyard.client.exporting.privacy import strip_private_settings
from modelyard.client.exporting.sampling import write_prompting
from modelyard.client.exporting.weights import WeightSource
from modelyard.client.transport import Transport
from modelyard.errors import PermanentError
from modelyard.schemas.artifact import Scheme
from modelyard.schemas.comparison import Comparison
from modelyard.schemas.export import Exported
from modelyard.schemas.record import Record
from modelyard.services.quantizer.export import (
    STAGING_NAME,
    absent_folders,
    is_occupied,
    remove_staging,
)
from modelyard.settings import Settings
from modelyard.system.disk import using_folder
from modelyard.system.threads import off_loop

_COMPARISONS_SEARCHED = 50


async def export(
    transport: Transport,
    record: Record,
    out: str | os.PathLike[str],
    settings: Settings,
    *,
    scheme: Scheme | None = None,
    base_model: str | None = None,
    calibrate: bool | None = None,
    calibration_data: str | os.PathLike[str] | None = None,
) -> Exported:
    """Fill `out`, which must be new or empty. A failure leaves it as it was."""
    _require_artifact(record)
    data = await read_aloud(Path(calibration_data)) if calibration_data else None
    folder = await off_loop(lambda: Path(out).expanduser().resolve())
    comparison = await _latest_comparison(transport, record)
    async with _staged(folder) as work:
        source = WeightSource(await transport.artifacts(), record, work, settings)
        weights = await source.gather(scheme, base_model, calibrate, data)
        usage = await write_prompting(weights.folder, record)
        stripped = await off_loop(lambda: strip_private_settings(weights.folder))
        card = model_card(record, weights, usage, comparison)
        await off_loop(lambda: (weights.folder / "README.md").write_text(card, encoding="utf-8"))
        files = await off_loop(lambda: _publish(weights.folder, folder))
    return Exported(
        submission_id=record.submission_id,
        path=folder,
        scheme=weights.manifest.scheme,
        calibrated=weights.manifest.calibration is not None,
        files=files,
        comparison_id=comparison.comparison_id if comparison else None,
        notes=[*weights.notes, *usage.notes, *stripped],
    )


def _require_artifact(record: Record) -> None:
    if record.is_being_torn_down or record.status == "torndown":
        why = "Its teardown removes its weights. Redeploy it, which makes them again."
    elif record.artifact is not None:
        return
    elif record.status == "failed":
        why = "It failed before its weights were stored. Its status says why."
    else:
        why = "Its weights are not stored yet. Try again after its quantize stage."
    raise PermanentError("no_artifact", f"{record.submission_id} cannot be exported. {why}")


async def _latest_comparison(transport: Transport, record: Record) -> Comparison | None:
    """The latest that has measured it."""
    own, comparisons = record.submission_id, await transport.comparisons()
    for each in await comparisons.newest(submission_id=own, limit=_COMPARISONS_SEARCHED):
        if each.status == "done" and any(r.submission_id == own and not r.error for r in each.rows):
            return each
    return None


@contextlib.asynccontextmanager
async def _staged(out: Path) -> AsyncIterator[Path]:
    """An empty, hidden folder inside `out`. What a killed export has left there is cleared."""
    if await off_loop(lambda: is_occupied(out)):
        raise PermanentError(
            "out_not_empty",
            f"{out} already holds files, which modelyard will not overwrite. Give a new or empty "
            "folder.",
        )
    staging, created = out / STAGING_NAME, await off_loop(lambda: absent_folders(out))
    work, lock = staging / "export", FileLock(staging / "lock", timeout=0, thread_local=False)
    with using_folder(out):
        try:
            await off_loop(lock.acquire)
        except Timeout:
            message = f"Another export is writing {out}. Wait for it, or give another folder."
            raise PermanentError("out_in_use", message) from None
        try:
            await off_loop(lambda: shutil.rmtree(work, ignore_errors=True))
            await off_loop(work.mkdir)
            yield work
        finally:
            lock.release()
            await off_loop(lambda: remove_staging(staging, created))


def _publish(made: Path, out: Path) -> dict[str, int]:
    sizes = {file.name: file.stat().st_size for file in sorted(made.glob("[!.]*"))}
    for name in sorted(sizes, key=lambda name: name == "config.json"):  # nothing loads without it
        (made / name).rename(out / name)
    return sizes
