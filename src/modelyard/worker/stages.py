"""Runs one stage: take its lease, start it, run its handler, and commit how that ended."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import structlog

from modelyard.bus.leases import LeaseLostError
from modelyard.errors import BusyError, ModelyardError, PermanentError
from modelyard.schemas.events import StageFailed, SubmissionAudit
from modelyard.schemas.lifecycle import Refusal
from modelyard.schemas.record import Record
from modelyard.schemas.stages import (
    Change,
    ClockStepped,
    StagePaused,
    StageRun,
    StageStarted,
    never_fails,
    now,
)
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.system.tasks import guarded
from modelyard.worker import StageRoute, metrics
from modelyard.worker.job import Job, WithdrawnError, stage_lease
from modelyard.worker.setbacks import backoff, setback

log = structlog.get_logger()


@dataclass(frozen=True)
class StageRunner:
    state: State
    settings: Settings
    handing_back: asyncio.Event
    """Set when the service stops, and its jobs must go to another replica."""
    room: AbstractAsyncContextManager[None]

    async def run(self, route: StageRoute, record: Record, deliveries: int) -> float | None:
        """Returns the seconds after which the event must come again, or None if it need not."""
        pause = backoff(deliveries, self.settings.max_backoff_seconds)
        try:
            async with self.room:
                finished = await self.state.leases.holding(
                    stage_lease(record.submission_id, route.stage),
                    partial(self._attempt, route, record),
                    busy="Another worker is at this stage.",
                )
        except BusyError:
            return min(pause, self.settings.lease_seconds / 10)
        except LeaseLostError as error:
            log.warning(error.message)
            await self._ask_for_audit(record)
            return pause
        if finished:
            return None
        return 0 if self.handing_back.is_set() else pause

    async def _attempt(self, route: StageRoute, record: Record) -> bool:
        # The start is committed under the lease. So either it is refused, or a deleter that
        # commits its intent later sees the lease and waits.
        start = StageStarted(stage=route.stage, generation=record.generation)
        began = time.monotonic()
        started = await self.state.records.commit(record.submission_id, start)
        if isinstance(started, Refusal) or (run := started.run_of(route.stage)) is None:
            return True
        job = Job(self.state, started, route.stage)
        try:
            with metrics.JOBS.labels(route.stage).track_inprogress():
                outcome = await self._outcome(route, job, run)
        except WithdrawnError as withdrawn:
            log.info(str(withdrawn))
            return True
        _count(route.stage, outcome, seconds := time.monotonic() - began)
        try:
            if abs(step := (now() - start.time).total_seconds() - seconds) > 1:
                await job.commit(ClockStepped(stage=route.stage, seconds=step))
            await job.commit(outcome)
        except WithdrawnError as refused:
            # Nothing is undone here, because a twin of this job may own the same names.
            log.info("The result came too late.", reason=str(refused))
            await self._ask_for_audit(record)
            return True
        if isinstance(outcome, StageFailed):
            log.error("Stage failed.", code=outcome.code, reason=outcome.message)
            return True
        if not isinstance(outcome, StagePaused):
            log.info("Stage ended.", outcome=type(outcome).__name__)
            return True
        if outcome.note != run.note:
            await job.say(f"The {route.stage} stage is {outcome.state}: {outcome.note}", "WARNING")
        return False

    async def _outcome(self, route: StageRoute, job: Job, run: StageRun) -> Change:
        most = self.settings.max_attempts
        try:
            if run.fruitless_attempts > most and not never_fails(route.stage):
                raise PermanentError(
                    "keeps_dying",
                    f"The {route.stage} stage was started {most} times, and the process doing the "
                    "work died before it could finish. The usual cause is too little memory.",
                )
            result = await guarded(route.handler(job), job.watch(), self.until_handing_back())
            return job.bounded(result)
        except WithdrawnError:
            raise
        except Exception as error:
            if not isinstance(error, ModelyardError):
                log.exception("The handler has a bug.")
            return setback(error, job.record.run_of(route.stage) or run, most)

    async def until_handing_back(self) -> NoReturn:
        await self.handing_back.wait()
        raise BusyError("worker_stopped", "Its worker was stopped, and the next will take it up.")

    async def _ask_for_audit(self, record: Record) -> None:
        audit = SubmissionAudit(submission_id=record.submission_id, generation=record.generation)
        await self.state.records.publish(audit)


def _count(stage: str, outcome: Change, seconds: float) -> None:
    ending = "failed" if isinstance(outcome, StageFailed) else "done"
    if isinstance(outcome, StagePaused):
        ending = "blocked" if outcome.blocked else outcome.state
    metrics.STAGE_SECONDS.labels(stage, ending).observe(seconds)
    if isinstance(outcome, StageFailed | StagePaused):
        metrics.SETBACKS.labels(stage, outcome.code).inc()
