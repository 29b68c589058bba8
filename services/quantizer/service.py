"""The quantizer on the bus: it finds a submission's artifact, or makes it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import Manifest, ModelFacts
from modelyard.schemas.events import (
    Artifact,
    Event,
    ModelQuantized,
    StageFailed,
    SubmissionTorndown,
)
from modelyard.schemas.prompting import Formatter, GenerationParams
from modelyard.schemas.record import Record
from modelyard.schemas.stages import ArtifactClaimed
from modelyard.services.quantizer.build import build_artifact, ensure_verified, verifies
from modelyard.services.quantizer.devices import describe_devices
from modelyard.services.quantizer.finished import finished_artifact
from modelyard.services.quantizer.plan import Plan, make_plan
from modelyard.services.quantizer.schemes import default_scheme
from modelyard.services.quantizer.uploaded import open_upload
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.stores import ArtifactStore
from modelyard.stores.opening import open_store
from modelyard.system.threads import off_loop
from modelyard.worker import Job, Reaction, Service, stage_routes


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with open_store(settings, state.installation) as store:
        quantizer, slots = Quantizer(settings, state, store), settings.quantize_jobs
        yield Service(
            [
                *stage_routes("quantizer", quantize=(quantizer.quantize, slots)),
                Reaction(ModelQuantized, quantizer.drop_token),
                Reaction(StageFailed, quantizer.drop_token),
                Reaction(SubmissionTorndown, quantizer.drop_token),
            ]
        )


@dataclass(frozen=True)
class Quantizer:
    settings: Settings
    state: State
    store: ArtifactStore

    async def drop_token(self, event: Event) -> None:
        """Not before the stage's end is committed, since another attempt would need it."""
        if record := await self.state.records.get(event.submission_id or ""):
            await self.state.source_tokens.delete(record.ledger.admission_key)

    async def quantize(self, job: Job) -> ModelQuantized:
        record = job.record
        if record.artifact is not None:  # a redeploy, which needs no source while this is whole
            key = await self._claim(job, record.artifact.digest)
            if manifest := await finished_artifact(self.store, key):
                return self._quantized(record, key, manifest, record.model_revision, reused=True)

        plan = await self._plan(record)
        self._params(record, plan.model)  # refuses before any weight has moved
        pinned = f" at {plan.revision[:12]}" if plan.revision else ""
        await job.say(
            f"Found {plan.model.architecture}{pinned}, with {plan.model.num_parameters:,} "
            f"parameters in {plan.source_bytes / 1e6:,.1f} MB."
        )
        for note in plan.notes:
            await job.say(note)
        key = await self._claim(job, plan.digest)
        manifest, reused = await self.state.leases.holding(
            f"artifact.{key}",
            partial(self._find_or_make, job, plan, key),
            busy="Another submission is quantizing the same weights, and both will use the result.",
        )
        return self._quantized(record, key, manifest, plan.revision, reused=reused)

    async def _plan(self, record: Record) -> Plan:
        model, revision = record.submission.source
        given = await self.state.source_tokens.get(record.ledger.admission_key)
        fallback = None if record.is_internal_developer else ""  # the operator's token, or none
        scheme = record.submission.scheme or default_scheme(
            await off_loop(lambda: self.settings.serving_capability)
        )
        is_upload = record.submission.upload_id is not None
        return await make_plan(
            await open_upload(record, self.state.uploads, self.store) if is_upload else model,
            revision=record.model_revision or revision,
            scheme=scheme,
            max_bytes=self.settings.max_model_bytes,
            token=given.token if given else fallback,
            allow_folders=self.settings.allow_folders and record.is_internal_developer,
        )

    async def _claim(self, job: Job, digest: str) -> str:
        await job.commit(ArtifactClaimed(digest=digest))
        record = job.record
        return await self.state.artifacts.join(digest, record.submission_id, record.generation)

    async def _find_or_make(self, job: Job, plan: Plan, key: str) -> tuple[Manifest, bool]:
        verify, device = verifies(plan, self.settings.verify), self.settings.quantize_device
        if found := await finished_artifact(self.store, key):
            if not verify:
                return found, True
            manifest = await ensure_verified(plan, self.store, key, found, device=device)
            if manifest is not found:
                await job.say(describe_devices({"verify": manifest.devices["verify"]}))
            return manifest, True
        manifest = await build_artifact(
            plan,
            self.store,
            key,
            device=device,
            verify=verify,
            progress=partial(job.progress, unit="bytes"),
        )
        if manifest.devices:
            await job.say(describe_devices(manifest.devices))
        return manifest, False

    def _params(self, record: Record, model: ModelFacts) -> GenerationParams:
        try:
            return record.submission.generation_params.resolved(
                light=self.settings.light, context_length=model.context_length
            )
        except ValueError as error:
            raise PermanentError("context_too_short", str(error)) from error

    def _quantized(
        self, record: Record, key: str, manifest: Manifest, revision: str | None, *, reused: bool
    ) -> ModelQuantized:
        self._check_fidelity(manifest)
        fallback = None if manifest.model.has_chat_template else Formatter()
        return ModelQuantized(
            artifact=Artifact(
                uri=self.store.uri(key),
                scheme=manifest.scheme,
                bytes=manifest.bytes,
                reused=reused,
                digest=manifest.digest,
                key=key,
                fidelity=manifest.fidelity,
            ),
            model=manifest.model,
            model_revision=revision,
            formatter=record.submission.formatter or fallback,
            generation_params=self._params(record, manifest.model),
        )

    def _check_fidelity(self, manifest: Manifest) -> None:
        kl, most = manifest.fidelity.kl, self.settings.max_kl
        agreement, least = manifest.fidelity.top1_agreement, self.settings.min_top1_agreement
        if kl is not None and most is not None and kl > most:
            finding = f"its KL from the original is {kl:.3g}, and the limit is {most:g}"
        elif agreement is not None and least is not None and agreement < least:
            finding = (
                f"it picks the original's token {agreement:.1%} of the time, under {least:.1%}"
            )
        else:
            return
        raise PermanentError(
            "fidelity_too_low",
            f"As {manifest.scheme} the model changes too much: {finding}. "
            "Resubmit with a scheme that keeps more bits.",
        )
