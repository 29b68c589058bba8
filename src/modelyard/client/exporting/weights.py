"""Gets a submission's weights as a model that stands alone: copied, or merged and quantized."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast, get_args

from modelyard.client.transport import ArtifactReader
from modelyard.client.uploading import Meter
from modelyard.errors import PermanentError
from modelyard.schemas.artifact import MANIFEST_NAME, Manifest, Scheme
from modelyard.schemas.calibration import CalibrationData, wants_calibration
from modelyard.schemas.events import Artifact
from modelyard.schemas.record import Record
from modelyard.services.gateway.artifact_files import cure_for_damage
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.calibrating import Calibration, calibrates
from modelyard.services.quantizer.plan import Plan, calibrated_digest, make_plan
from modelyard.services.quantizer.steps import StepClock, StepLines
from modelyard.settings import Settings
from modelyard.stores.folder import FolderStore
from modelyard.stores.integrity import Hasher
from modelyard.system.threads import off_loop

log = logging.getLogger(__name__)

_NAME_THE_BASE = "Give the base's Hub id, or a folder that holds it, with --base-model."


@dataclass(frozen=True)
class Weights:
    folder: Path
    manifest: Manifest
    base_model: str | None
    """A LoRA's base, as the manifest names it."""
    notes: tuple[str, ...] = ()
    """How they differ from those that were measured."""


@dataclass(frozen=True)
class WeightSource:
    _artifacts: ArtifactReader
    _record: Record
    _work: Path
    _settings: Settings

    async def gather(
        self,
        scheme: Scheme | None,
        base_model: str | None,
        calibrate: bool | None,
        data: CalibrationData | None,
    ) -> Weights:
        record, own = self._record, self._record.attached or self._record.weights
        if scheme not in (None, *get_args(Scheme)):
            choices = ", ".join(get_args(Scheme))
            raise PermanentError("bad_request", f"{scheme!r} is no scheme. Choose from {choices}.")
        if base_model and record.attached is None:
            raise PermanentError(
                "bad_request",
                f"--base-model is for an attached adapter, and {record.submission_id} has weights "
                "of its own. Leave it out.",
            )
        if data and calibrate is False:
            message = "calibrate is off, so calibration_data would not be used. Leave one out."
            raise PermanentError("bad_request", message)
        scheme, served = scheme or cast("Scheme", own.scheme), own.calibration
        usual = served is not None or (self._settings.calibrate and scheme != own.scheme)
        wanted = calibrates(wants_calibration(calibrate, data), scheme, by_default=usual)
        calibration = Calibration(data=data) if wanted else None
        manifest = await self._artifacts.manifest(record, own)
        if record.attached:
            return await self._merged(own, manifest, scheme, calibration, base_model)
        same_data = data is None or data.digest == record.submission.calibration_data
        if scheme == own.scheme and wanted == (served is not None) and same_data:
            return Weights(await self._copy(own, manifest), manifest, manifest.base_model)
        return await self._converted(own, manifest, scheme, calibration)

    async def _merged(
        self,
        adapter: Artifact,
        manifest: Manifest,
        scheme: Scheme,
        calibration: Calibration | None,
        given: str | None,
    ) -> Weights:
        """From the stored adapter, so the trainer's folder is not needed."""
        served, notes = self._record.weights, list[str]()
        if served.scheme == "none" and not given:
            stored = await self._artifacts.manifest(self._record, served)
            base = str(await self._copy(served, stored))
        else:
            # Merged into rounded weights and rounded again, most of an adapter would be lost.
            names = manifest.base_model, self._record.submission.base_model
            base, is_same = await self._original_base(given, *names)
            if not is_same:
                notes.append(
                    "The base that the adapter is merged into was named at the export, and its "
                    "files are not known to be those of the base that was measured."
                )
        folder = await self._copy(adapter, manifest)
        await off_loop((folder / "config.json").unlink)  # which is that of the served scheme
        plan = await make_plan(
            str(folder), revision=None, scheme=scheme, base_model=base, calibration=calibration
        )
        over = "its base" if served.scheme == "none" else f"its base as {served.kind}"
        then = "" if scheme == "none" else f", and then quantized to {_kind(plan)}"
        notes.insert(
            0,
            f"The figures were measured on the adapter, attached to {over}. Here it is merged into "
            f"the unquantized base{then}, so replies can differ from those that were measured.",
        )
        return await self._build(plan, plan.hub_base or manifest.base_model, notes)

    async def _original_base(self, given: str | None, *names: str | None) -> tuple[str, bool]:
        """A name for it, and whether that is proven to hold what was served."""
        served = self._record.weights
        if given:
            given = await off_loop(partial(_absolute, given))
            with _as_cause("--base-model cannot be used"):
                return given, await self._gives(served, given)
        cause = "Its name is not known here."
        for name in dict.fromkeys(filter(None, names)):
            try:
                if await self._gives(served, name):
                    return name, True
                cause = f"{name} no longer holds the files that were served."
            except PermanentError as error:
                cause = error.message
        raise PermanentError(
            "no_base",
            f"The adapter of {self._record.submission_id} has to be merged into its unquantized "
            f"base, which cannot be had. {cause} {_NAME_THE_BASE}",
        )

    async def _gives(self, artifact: Artifact, model: str) -> bool:
        plan = await make_plan(model, revision=None, scheme=cast("Scheme", artifact.scheme))
        return _is_source(plan, artifact)

    async def _converted(
        self, own: Artifact, manifest: Manifest, scheme: Scheme, calibration: Calibration | None
    ) -> Weights:
        if own.scheme == "none":
            plan = await make_plan(
                str(await self._copy(own, manifest)),
                revision=None,
                scheme=scheme,
                calibration=calibration,
            )
        else:
            change, flags = f"The scheme {scheme}", "--scheme"
            if scheme == own.scheme:
                change, flags = "Another calibration", "the options of calibration"
            cure = f"Leave {flags} out to export it as {own.kind}."
            with _as_cause(f"{change} needs the unquantized source", cure):
                plan = await self._original(own, manifest, scheme, calibration)
        here = "calibrated anew" if _kind(plan) == own.kind else _kind(plan)
        note = (
            f"The figures were measured on the model as {own.kind}. Here it is {here}, so "
            "replies can differ from those that were measured."
        )
        return await self._build(plan, manifest.base_model, [note])

    async def _original(
        self, own: Artifact, manifest: Manifest, scheme: Scheme, calibration: Calibration | None
    ) -> Plan:
        submission = self._record.submission
        if submission.upload_id:
            raise PermanentError("no_source", "It was uploaded, and an upload is not sent back.")
        plan_as = partial(
            make_plan,
            submission.source[0],
            revision=self._record.model_revision,
            base_model=manifest.base_model or submission.base_model,
        )
        if not _is_source(await plan_as(scheme=cast("Scheme", own.scheme)), own):
            message = f"{submission.source[0]} no longer holds the files that were served."
            raise PermanentError("source_changed", message)
        if (plan := await plan_as(scheme=scheme, calibration=calibration)).scheme != scheme:
            raise PermanentError("no_source", "It was quantized already when it was submitted.")
        return plan

    async def _build(self, plan: Plan, base_model: str | None, notes: list[str]) -> Weights:
        meter = Meter("merge" if plan.merges else "quantize", plan.source_bytes)
        folder, served = self._work / "made", self._record.weights.calibration
        if served and served.data and plan.calibration and plan.calibration.data is None:
            notes.append(
                "What was served was calibrated on the submission's data, which is not sent back. "
                "This is calibrated on the model's own text, as --calibration-data was not given."
            )
        clock = StepClock(StepLines(log.info))
        manifest = await build_artifact(
            plan,
            FolderStore(self._work),
            folder.name,
            device=self._settings.quantize_device,
            verify=self._settings.verify,
            progress=clock.between(lambda done, _: meter.reach(done)),
            on_layer=clock,
        )
        await off_loop((folder / MANIFEST_NAME).unlink)
        notes += [note for note in manifest.notes if note not in plan.notes]
        return Weights(folder, manifest, base_model, tuple(notes))

    async def _copy(self, artifact: Artifact, manifest: Manifest) -> Path:
        folder = self._work / ("own" if artifact == self._record.artifact else "base")
        await off_loop(partial(_make_room, folder, manifest))
        meter = Meter("copy", manifest.bytes)
        for name, stored in manifest.files.items():
            hasher, chunks = Hasher(), self._artifacts.read(self._record, artifact, name)
            with await off_loop(partial(_create, folder / name)) as file:
                async with contextlib.aclosing(chunks):
                    async for chunk in chunks:
                        await off_loop(partial(file.write, chunk))
                        hasher.update(chunk)
                        meter.advance(len(chunk))
            if hasher.hash != stored.hash:
                raise PermanentError(
                    "damaged_artifact",
                    f"{name} of {self._record.submission_id} does not have the hash in its "
                    "manifest, so the stored file is damaged. " + cure_for_damage(self._record),
                )
        return folder


def _is_source(plain: Plan, artifact: Artifact) -> bool:
    return calibrated_digest(plain.digest, artifact.calibration) == artifact.digest


def _kind(plan: Plan) -> str:
    return f"calibrated {plan.scheme}" if plan.calibration else plan.scheme


def _create(file: Path) -> BinaryIO:
    return file.open("wb")


def _make_room(folder: Path, manifest: Manifest) -> None:
    if odd := next((name for name in manifest.files if Path(name).name != name), None):
        message = f"The manifest lists {odd!r}, which is no plain file name. Tell the operator."
        raise PermanentError("damaged_artifact", message)
    folder.mkdir()
    if manifest.bytes > (free := shutil.disk_usage(folder).free):
        raise PermanentError(
            "disk_full",
            f"The export needs {manifest.bytes:,} bytes of disk in {folder.parents[2]}, which has "
            f"{free:,} free. Free some space, or give a folder on another disk.",
        )


def _absolute(model: str) -> str:
    return str(Path(model).absolute()) if Path(model).is_dir() else model


@contextlib.contextmanager
def _as_cause(what: str, cure: str = "") -> Iterator[None]:
    try:
        yield
    except PermanentError as error:
        raise PermanentError(error.code, f"{what}. {error.message} {cure}".rstrip()) from error
