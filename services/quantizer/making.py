"""Finds an artifact in the store or makes it, and makes one again that is damaged."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast, get_args

from modelyard.errors import ModelyardError, PermanentError
from modelyard.schemas.artifact import Manifest, Scheme
from modelyard.schemas.events import Artifact
from modelyard.schemas.record import Record
from modelyard.services.quantizer.adapter_artifact import AdapterPlan, build_adapter_artifact
from modelyard.services.quantizer.build import build_artifact, ensure_verified, lacks_kl, verifies
from modelyard.services.quantizer.calibrating import Calibration
from modelyard.services.quantizer.devices import describe_devices
from modelyard.services.quantizer.finished import finished_artifact
from modelyard.services.quantizer.job_progress import JobProgress
from modelyard.services.quantizer.plan import Plan, make_plan, plan_base
from modelyard.services.quantizer.uploaded import open_upload
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.artifacts import digest_of
from modelyard.state.calibration_data import KeptData
from modelyard.stores import ArtifactStore
from modelyard.stores.manifests import OtherBytesError, contents_of
from modelyard.system.tasks import guarded
from modelyard.worker import Job

_BUSY = "Another submission is quantizing the same weights, and both will use the result."
_UNKNOWN_CONTENTS = "unknown"  # which no files match

Make = Callable[[], Awaitable[Manifest]]


@dataclass(frozen=True)
class Made:
    key: str
    manifest: Manifest
    reused: bool


@dataclass(frozen=True)
class Maker:
    settings: Settings
    state: State
    store: ArtifactStore

    async def plan(self, record: Record, scheme: Scheme, *, calibrated: bool) -> Plan:
        asked, calibration = record.submission, Calibration() if calibrated else None
        if calibrated and asked.calibration_data:
            kept = await KeptData.open(self.state.link, asked.developer_uid)
            calibration = Calibration(data=await kept.use(asked.calibration_data))
        model, revision = asked.source
        given = await self.state.source_tokens.get(record.ledger.admission_key)
        fallback = None if record.is_internal_developer else ""  # the operator's token, or none
        return await make_plan(
            await open_upload(record, self.state.uploads, self.store) if asked.upload_id else model,
            revision=record.model_revision or revision,
            scheme=scheme,
            max_bytes=self.settings.max_model_bytes,
            token=given.token if given else fallback,
            allow_folders=self.settings.allow_folders and record.is_internal_developer,
            base_model=asked.base_model,
            calibration=calibration,
            offline_repos=None if record.is_internal_developer else self.settings.offline_repos,
        )

    async def adapter(self, job: Job, plan: AdapterPlan, key: str) -> Made:
        build = partial(build_adapter_artifact, plan, self.store, key)
        return await self._find_or_make(job, key, build, quick=True)

    async def weights(self, job: Job, plan: Plan, key: str) -> Made:
        async def measure() -> Manifest:
            found = await finished_artifact(self.store, key, quick=True) or made.manifest
            device = self.settings.quantize_device
            manifest = await ensure_verified(plan, self.store, key, found, device=device)
            if manifest is not found:
                await job.say(describe_devices({"verify": manifest.devices["verify"]}))
            return manifest

        made = await self._find_or_make(job, key, partial(self._build, job, plan, key), quick=True)
        if not (verifies(plan, self.settings.verify) and lacks_kl(made.manifest)):
            return made
        manifest = await self.state.leases.holding(f"artifact.{key}", measure, busy=_BUSY)
        return replace(made, manifest=manifest)

    async def whole(self, job: Job, holder: Record, artifact: Artifact, key: str) -> Made:
        """An artifact that `holder` has been given, with every hash checked. Never another."""
        remake = partial(self._remake, job, holder, artifact, key)
        return await self._find_or_make(job, key, remake, quick=False)

    async def _find_or_make(self, job: Job, key: str, make: Make, *, quick: bool) -> Made:
        async def unless_made_meanwhile() -> Made:
            warn = partial(job.say, level="WARNING")
            found = await finished_artifact(self.store, key, quick=quick, on_damage=warn)
            return Made(key, found or await make(), reused=found is not None)

        # Reuse takes no lease, or the variants of a sweep would wait for each other.
        if found := await finished_artifact(self.store, key, quick=quick):
            made = Made(key, found, reused=True)
        else:
            lease = f"artifact.{key}"
            made = await self.state.leases.holding(lease, unless_made_meanwhile, busy=_BUSY)
        if contents := contents_of(made.manifest):
            await self.state.artifacts.note_contents(key, contents)
        return made

    async def _had(self, key: str) -> str | None:
        """The contents of what was once finished under this key, if anything was."""
        digest = digest_of(key)
        if (usage := await self.state.artifacts.usage(digest)) is None:
            return None
        if key in usage.contents:
            return usage.contents[key]
        users = (await self.state.records.each(usage.users)).values()
        is_held = any(user and user.holds(digest) and user.weights.key == key for user in users)
        return _UNKNOWN_CONTENTS if is_held else None

    async def _build(self, job: Job, plan: Plan, key: str) -> Manifest:
        told = JobProgress(job, key)
        building = build_artifact(
            plan,
            self.store,
            key,
            device=self.settings.quantize_device,
            verify=verifies(plan, self.settings.verify),
            progress=told.on_bytes,
            on_layer=told.on_layer,
            had=await self._had(key),
        )
        try:
            manifest = await guarded(building, told.keep_saving())
        except OtherBytesError:
            await self.state.artifacts.set_aside(key)
            raise
        for note in manifest.notes:
            if note not in plan.notes:
                await job.say(note)
        if manifest.devices:
            await job.say(describe_devices(manifest.devices))
        return manifest

    async def _remake(self, job: Job, holder: Record, artifact: Artifact, key: str) -> Manifest:
        """Any user's source will do, but only the holder's own trouble may be told."""
        usage = await self.state.artifacts.usage(artifact.digest)
        users = await self.state.records.each(usage.users if usage else ())
        others = {
            (user.submission.source, user.submission.base_model): user
            for user in users.values()
            if user and user.holds(artifact.digest) and user.submission_id != holder.submission_id
        }
        errors = []
        for user in (holder, *others.values()):
            try:
                manifest = await self._from_source_of(user, job, artifact, key)
            except OtherBytesError:
                raise  # no other source would help, and it has its own cure
            except ModelyardError as error:
                errors.append(error)
            else:
                await job.say(f"Made the artifact {key} again, from the same source weights.")
                return manifest
        if not isinstance(errors[0], PermanentError):
            raise errors[0]
        raise PermanentError(
            "cannot_remake",
            f"The artifact of {holder.submission_id} is damaged or lost, and cannot be made again. "
            f"{errors[0].message} Redeploy once its source is as it was, or submit anew.",
        )

    async def _from_source_of(
        self, user: Record, job: Job, artifact: Artifact, key: str
    ) -> Manifest:
        # A source that came quantized keeps its own scheme, whichever is asked for.
        scheme = cast("Scheme", artifact.scheme if artifact.scheme in get_args(Scheme) else "none")
        plan = await self.plan(user, scheme, calibrated=artifact.calibration is not None)
        if user.attached and plan.adapter:
            base = await plan_base(plan)
            adapter, plan = await AdapterPlan.of(plan, base.digest), base
            if adapter.digest == artifact.digest:
                return await build_adapter_artifact(adapter, self.store, key)
        if plan.digest != artifact.digest:
            raise PermanentError("source_changed", f"{user.model_repo} now gives other weights.")
        return await self._build(job, plan, key)
