"""The quantizer on the bus: it finds a submission's artifact, or makes it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from pydantic import ValidationError

from modelyard.errors import PermanentError
from modelyard.inference.tokenizer import check_template
from modelyard.schemas.artifact import Manifest, ModelFacts
from modelyard.schemas.checkpoint_files import GENERATION_CONFIG
from modelyard.schemas.events import (
    AdapterUse,
    Artifact,
    Event,
    ModelQuantized,
    StageFailed,
    SubmissionTorndown,
)
from modelyard.schemas.mistakes import explain
from modelyard.schemas.prompting import Formatter, GenerationParams
from modelyard.schemas.record import Record
from modelyard.schemas.stages import ArtifactClaimed, StageFinished
from modelyard.services.quantizer.adapter_artifact import AdapterPlan
from modelyard.services.quantizer.attaching import AdapterChooser
from modelyard.services.quantizer.calibrating import calibrates
from modelyard.services.quantizer.configs import unused_generation_settings
from modelyard.services.quantizer.fidelity import check_fidelity
from modelyard.services.quantizer.inheriting import stand_in
from modelyard.services.quantizer.making import Made, Maker
from modelyard.services.quantizer.plan import Plan
from modelyard.services.quantizer.publicity import RETRY_SECONDS, Publicity
from modelyard.services.quantizer.schemes import default_scheme
from modelyard.services.quantizer.sources import parse_json
from modelyard.serving.engines import serving_engine
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.calibration_data import KeptData
from modelyard.stores import ArtifactStore
from modelyard.stores.manifests import OtherBytesError
from modelyard.stores.opening import open_store
from modelyard.system.threads import off_loop
from modelyard.worker import Chore, Job, Reaction, Service, stage_routes


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    await KeptData.open(state.link, None)  # which makes its bucket, as each service does its own
    async with open_store(settings, state.installation) as store:
        quantizer, slots = Quantizer(settings, state, store), settings.quantize_jobs
        yield Service(
            [
                *stage_routes(
                    "quantizer",
                    quantize=(quantizer.quantize, slots),
                    remake=(quantizer.remake, slots),
                ),
                Reaction(ModelQuantized, quantizer.drop_token),
                Reaction(StageFailed, quantizer.drop_token),
                Reaction(SubmissionTorndown, quantizer.drop_token),
            ],
            chores=[Chore((await Publicity.open(state)).learn, RETRY_SECONDS)],
            stages_at_once=slots,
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
        try:
            return await self._quantize(job)
        except OtherBytesError:  # that copy is now set aside, so the next claim gets another key
            said = "The damaged artifact cannot be made again to the byte, so a fresh one is made."
            await job.say(said, "WARNING")
            return await self._quantize(job)

    async def _quantize(self, job: Job) -> ModelQuantized:
        record = job.record
        if kept := await self._kept(job, record) or await self._inherited(job):
            return kept

        plan = await self._plan(job)
        # These refuse before any weight has moved.
        self._params(record, plan.model, plan.small_files.get(GENERATION_CONFIG))
        await off_loop(lambda: self._check_engine(plan))
        if record.submission.formatter is None:
            await off_loop(lambda: check_template(plan.small_files))
        use, base = await self._adapter_use(job, plan)
        pinned = f" at {plan.revision[:12]}" if plan.revision else ""
        await job.say(
            f"Found {plan.model.architecture}{pinned}, with {plan.model.num_parameters:,} "
            f"parameters in {plan.source_bytes / 1e6:,.1f} MB."
        )
        for note in [*plan.notes, *_preset_notes(record, plan)]:
            await job.say(note)
        if use and base:
            quantized = await self._attach(job, plan, use, base)
        else:
            made = await self._maker.weights(job, plan, await self._claim(job, plan.digest))
            quantized = await self._quantized(record, made, plan.revision, use)
        return quantized.model_copy(update={"is_public": plan.sources[0].is_public})

    async def remake(self, job: Job) -> StageFinished:
        """Make the submission's artifacts whole again, under the keys that its service knows."""
        for artifact in filter(None, (job.record.attached, job.record.weights)):
            await self._maker.whole(job, job.record, artifact, artifact.key)
        return StageFinished(stage="remake")

    async def _inherited(self, job: Job) -> ModelQuantized | None:
        """A resubmission whose folder is gone takes the artifacts that were made from it."""
        earlier = await stand_in(job.record, self.state.records, self.settings)
        if earlier is None:
            return None
        kept = await self._kept(job, earlier)
        await job.say(f"The folder is gone, so the weights are those of {earlier.submission_id}.")
        return kept

    async def _kept(self, job: Job, holder: Record) -> ModelQuantized | None:
        """A redeploy keeps its weights, and needs no source while its artifacts are whole."""
        if holder.artifact is None:
            return None
        record, use = job.record, holder.adapter
        own = await self._whole(job, holder, holder.artifact)
        if not (use and use.base):
            return await self._quantized(record, own, holder.model_revision, use)
        architecture, scheme = own.manifest.model.architecture, own.manifest.scheme
        if obstacle := await self._chooser.serving_obstacle(architecture, scheme):
            raise obstacle.refusal(record)
        base = await self._whole(job, holder, use.base)
        return await self._quantized(record, own, holder.model_revision, use, base)

    async def _whole(self, job: Job, holder: Record, artifact: Artifact) -> Made:
        key = await self._claim(job, artifact.digest)
        return await self._maker.whole(job, holder, artifact, key)

    @property
    def _maker(self) -> Maker:
        return Maker(self.settings, self.state, self.store)

    @property
    def _chooser(self) -> AdapterChooser:
        return AdapterChooser(self.settings, self.state.router)

    async def _adapter_use(self, job: Job, plan: Plan) -> tuple[AdapterUse | None, Plan | None]:
        if plan.adapter:
            use, base = await self._chooser.choose(job.record, plan)
            return use.model_copy(update={"base_model": plan.hub_base}), base
        whole = f"{plan.sources[0].name} holds whole weights, and is no LoRA"
        if job.record.submission.adapter == "attach":
            raise PermanentError(
                "cannot_attach",
                f"{whole}, so there is nothing to attach. Leave adapter out, or submit the "
                "adapter's files alone.",
            )
        if job.record.submission.adapter == "merge":
            await job.say(f"{whole}, so there is nothing to merge.")
        return None, None

    async def _attach(self, job: Job, merged: Plan, use: AdapterUse, base: Plan) -> ModelQuantized:
        plan = await AdapterPlan.of(merged, base.digest)
        key, base_key = await self._claim(job, plan.digest), await self._claim(job, base.digest)
        # The adapter first: it takes a moment, and if it has diverged no base is needed.
        own = await self._maker.adapter(job, plan, key)
        shared = await self._maker.weights(job, base, base_key)
        verb = "Reusing" if shared.reused else "Made"
        await job.say(f"{verb} the base's artifact of {shared.manifest.bytes / 1e6:,.1f} MB.")
        use = use.model_copy(update={"rank": plan.rank})
        return await self._quantized(job.record, own, merged.revision, use, shared)

    async def _plan(self, job: Job) -> Plan:
        record, asked = job.record, job.record.submission
        scheme = asked.scheme or default_scheme(
            await off_loop(lambda: self.settings.serving_capability)
        )
        # A redeploy keeps its weights, whatever has become of the operator's default.
        by_default = record.ledger.was_calibrated if record.model else self.settings.calibrate
        calibrated = calibrates(
            asked.calibrates, scheme, by_default=by_default, chosen=bool(asked.scheme)
        )
        if asked.calibration_data and not calibrated:
            await job.say("The calibration data is not used, as calibrate is off.")
        return await self._maker.plan(record, scheme, calibrated=calibrated)

    async def _claim(self, job: Job, digest: str) -> str:
        await job.commit(ArtifactClaimed(digest=digest))
        record = job.record
        return await self.state.artifacts.join(digest, record.submission_id, record.generation)

    def _check_engine(self, plan: Plan) -> None:
        settings = self.settings
        if plan.vllm_objection and serving_engine(settings)[0] == "vllm":
            cure = "Correct config.json if it is mistaken, or serve it with the engine predictor."
            raise PermanentError("unsupported_by_engine", f"{plan.vllm_objection} {cure}")

    def _params(self, record: Record, model: ModelFacts, config: bytes | None) -> GenerationParams:
        """`config` is the model's generation_config.json."""
        asked, preset = record.submission.generation_params, record.submission.preset
        recommended = _recommended(config) if preset == "assistant" else None
        light, context, most = self.settings.light, model.context_length, self.settings.max_context

        def within(tokens: int | None, params: GenerationParams = asked) -> GenerationParams:
            return params.resolved(
                light=light, context_length=tokens, preset=preset, recommended=recommended
            )

        try:
            params = within(context)
        except ValueError as error:
            raise PermanentError("context_too_short", str(error)) from error
        if preset != "assistant":
            return params
        most = min(most, context or most)
        with suppress(ValueError):
            return within(most)
        # A length that was chosen beyond max_context is no reason for the other to grow.
        usual = within(most, GenerationParams())
        left = {"max_input_tokens", "max_output_tokens"} - asked.model_fields_set
        return params.model_copy(
            update={name: min(getattr(params, name), getattr(usual, name)) for name in left}
        )

    async def _quantized(
        self,
        record: Record,
        own: Made,
        revision: str | None,
        use: AdapterUse | None,
        base: Made | None = None,
    ) -> ModelQuantized:
        weights, model = (base or own).manifest, own.manifest.model
        check_fidelity(weights, self.settings)
        if use and base:
            use = use.model_copy(update={"base": self._artifact(base, weights)})
        fallback = None if model.has_chat_template else Formatter()
        generation_config = await self.store.read(own.key, GENERATION_CONFIG)
        return ModelQuantized(
            artifact=self._artifact(own, weights),
            adapter=use,
            model=model,
            model_revision=revision,
            formatter=record.submission.formatter or fallback,
            generation_params=self._params(record, model, generation_config),
        )

    def _artifact(self, made: Made, weights: Manifest) -> Artifact:
        return Artifact(
            uri=self.store.uri(made.key),
            scheme=made.manifest.scheme,
            bytes=made.manifest.bytes,
            reused=made.reused,
            digest=made.manifest.digest,
            key=made.key,
            fidelity=weights.fidelity,
            calibration=weights.calibration,
        )


def _preset_notes(record: Record, plan: Plan) -> list[str]:
    settings = parse_json(GENERATION_CONFIG, plan.small_files.get(GENERATION_CONFIG, b"{}"))
    unused = unused_generation_settings(settings)
    if record.submission.preset != "assistant" or not unused:
        return []
    note = f"The preset assistant does not use {GENERATION_CONFIG}'s {', '.join(unused)}."
    if {"max_length", "max_new_tokens"} & {*unused}:
        note += " To limit a reply's length, set max_output_tokens."
    return [note]


def _recommended(generation_config: bytes | None) -> GenerationParams:
    try:
        return GenerationParams.recommended_by(
            parse_json(GENERATION_CONFIG, generation_config or b"{}")
        )
    except ValidationError as error:
        raise PermanentError(
            "bad_generation_config",
            f"The preset assistant takes its sampling from {GENERATION_CONFIG}, where "
            f"{explain(error, GenerationParams)} Correct the file, or use the preset chaiverse.",
        ) from error
