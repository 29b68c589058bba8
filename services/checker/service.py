"""The checker on the bus: it decides whether a service is fit to be deployed, and profiles it."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError

from modelyard.errors import BusyError
from modelyard.inference.models import ChatModels, open_chat_models
from modelyard.schemas.events import ModelProfiled, StageFailed, SubmissionDeployed
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.profile import CHAIVERSE_SLO_SECONDS, LatencyLevel, Profile
from modelyard.schemas.record import Record
from modelyard.services.checker.profile import describe_level, run_sweep
from modelyard.services.checker.stress import stress_check
from modelyard.services.checker.sweep import Plan, Sweep
from modelyard.services.checker.workload import Workload
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.worker import Job, Service, stage_routes
from modelyard.worker.turns import compared_first_lease, in_turn, load_lease

_LIGHT_SLO_SECONDS = 5.0
_REUSED = "Reused from a submission of the same weights, hardware and request shape."
_ON_THE_LIVE_SERVICE = (
    "Measured on the live service, since a profiling replica had no room. "
    "Other requests at the time would have skewed the figures."
)
_IN_TURN = "Another user of its service is being checked or compared, which would slow both."


@contextlib.asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with open_chat_models(settings, state) as models:
        checker = Checker(models, state, settings)
        check = checker.check, settings.check_jobs
        profile = checker.profile, settings.evaluation_jobs
        yield Service(stage_routes("checker", check=check, profile=profile))


@dataclass(frozen=True)
class Checker:
    models: ChatModels
    state: State
    settings: Settings

    async def check(self, job: Job) -> SubmissionDeployed | StageFailed:
        """Send realistic conversations to the service, and judge its speed and its replies."""
        leases, record = self.state.leases, job.record
        if await leases.is_held(compared_first_lease(record.submission_id)):
            raise BusyError("busy", "A comparison is measuring it first.")
        return await leases.holding(load_lease(record), partial(self._check, job), busy=_IN_TURN)

    async def _check(self, job: Job) -> SubmissionDeployed | StageFailed:
        settings = self.settings
        model = await self.models.acquire(self._as_timed(job.record), rewards=False, retries=False)
        start = time.perf_counter()
        stress = await stress_check(
            model,
            gate_seconds=settings.stress_gate_seconds,
            max_rounds=settings.stress_rounds,
            burst=settings.stress_burst,
            progress=job.progress,
        )
        stress = stress.model_copy(update={"seconds": time.perf_counter() - start})
        for note in stress.notes:
            await job.say(note, "WARNING")
        if stress.passed:
            asked = job.record.submission.evaluations
            wanted = [name for name in settings.evaluations if asked is None or name in asked]
            return SubmissionDeployed(
                endpoint=job.record.endpoint, stress=stress, evaluations=wanted
            )
        return StageFailed(stage="check", code=stress.code, message=stress.reason, stress=stress)

    async def profile(self, job: Job) -> ModelProfiled:
        """Measure latency against concurrency on the profiling replica, or the live service."""
        if profile := await self._profiled_alike(job.record):
            notes = list(dict.fromkeys([*profile.notes, _REUSED]))
            return ModelProfiled(
                profile=profile.model_copy(update={"reused": True, "notes": notes})
            )
        return await in_turn(self.state.leases, self.settings, partial(self._profile, job))

    async def _profiled_alike(self, record: Record) -> Profile | None:
        other = await self.state.records.get(record.ledger.profile_of or "")
        return other.profile if other and other.ledger.profiled_as == record.profile_key else None

    async def _profile(self, job: Job) -> ModelProfiled:
        async def measured(sweep: Sweep, level: LatencyLevel | None) -> None:
            await job.save(sweep.model_dump(mode="json"))
            if level is not None:
                await job.say(describe_level(level))

        on_live = job.record.profiles_live
        model = await self.models.acquire(
            self._as_timed(job.record), rewards=False, for_profile=True
        )
        workload = await Workload.warmed_up(model.client, model.params, model.tokenizer)
        sweep = await run_sweep(
            workload.send,
            self._sweep_so_far(job),
            measured=measured,
            progress=partial(job.progress, unit="budgeted seconds"),
        )
        profile = workload.described(sweep.profile())
        notes = [*profile.notes, _ON_THE_LIVE_SERVICE] if on_live else profile.notes
        where = {"device": job.record.ledger.profiler_device, "notes": notes}
        return ModelProfiled(profile=profile.model_copy(update=where))

    def _as_timed(self, record: Record) -> Record:
        """An assistant's default lengths are bounds, and no measure of a usual request."""
        if record.preset != "assistant":
            return record
        given, params = record.submission.generation_params, record.generation_params
        usual = given.resolved(light=self.settings.light)
        names = ("max_input_tokens", "max_output_tokens")
        lengths = {name: min(getattr(usual, name), getattr(params, name)) for name in names}
        return with_fields(record, generation_params=params.model_copy(update=lengths))

    def _sweep_so_far(self, job: Job) -> Sweep:
        settings = self.settings
        usual = _LIGHT_SLO_SECONDS if settings.light else CHAIVERSE_SLO_SECONDS
        plan = Plan(
            slo_seconds=settings.profile_slo_seconds or usual,
            max_concurrency=settings.profile_max_concurrency,
            seconds=settings.profile_seconds,
        )
        with contextlib.suppress(ValidationError):  # nothing is saved, or by another version
            return Sweep.model_validate(job.saved).model_copy(update={"plan": plan})
        return Sweep(plan=plan)
