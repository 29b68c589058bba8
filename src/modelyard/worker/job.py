"""One attempt at one stage of one submission, as its handler sees it."""

import asyncio
from collections.abc import Iterable
from typing import Any, NoReturn

import structlog

from modelyard.errors import PermanentError
from modelyard.schemas.events import MAX_EVENT_BYTES, read_body
from modelyard.schemas.lifecycle import Refusal
from modelyard.schemas.record import Record
from modelyard.schemas.stages import Change, ProgressSaved, Stage
from modelyard.state import State
from modelyard.state.journal import Level, LogLine, Progress

log = structlog.get_logger()

_WATCH_SECONDS = 0.25
_ENVELOPE_BYTES = 256  # the ids that a commit adds


def stage_lease(submission_id: str, stage: Stage) -> str:
    return f"stage.{submission_id}.{stage}"


class WithdrawnError(Exception):
    """The stage is no longer due: its submission was torn down, or has moved on without it."""


class Job:
    def __init__(self, bus: State, record: Record, stage: Stage) -> None:
        self.record = record
        self.stage = stage
        self._state = bus
        self._progress: Progress | None = None

    async def say(self, entry: str, level: Level = "INFO") -> None:
        """Add a line to the submission's log."""
        getattr(log, level.lower())(entry)
        await self._state.journal.write(
            self.record.submission_id, LogLine(level=level, entry=entry)
        )

    def progress(self, done: int, total: int, unit: str = "requests") -> None:
        """Say how far the work is. Cheap enough to call at any rate."""
        self.report(Progress(stage=self.stage, done=done, total=total, unit=unit))

    def report(self, progress: Progress) -> None:
        self._progress = progress

    async def commit(self, change: Change) -> None:
        """Commit `change` for this job's generation. Raises WithdrawnError if it is refused."""
        change = change.model_copy(update={"generation": self.record.generation})
        result = await self._state.records.commit(self.record.submission_id, change)
        if isinstance(result, Refusal):
            raise WithdrawnError(result.reason)
        self.record = result

    @property
    def saved(self) -> dict[str, Any] | None:
        """What an earlier attempt at this stage saved."""
        return self.record.ledger.saved.get(self.stage)

    async def save(self, state: dict[str, Any]) -> None:
        """Keep a little JSON on the record, for the next attempt to go on from."""
        await self.commit(self.bounded(ProgressSaved(stage=self.stage, state=state)))

    def bounded(self, change: Change) -> Change:
        """Refuse a result that could fill the record, which would then take no teardown."""
        try:
            read_body(change.model_dump_json().encode(), MAX_EVENT_BYTES - _ENVELOPE_BYTES)
        except ValueError as error:
            message = f"The {self.stage} stage's result is too large to keep. {error}"
            raise PermanentError("result_too_large", message) from error
        return change

    async def builders_stopped(
        self, stages: Iterable[Stage] = ("quantize", "deploy", "restore", "deploy_profiler")
    ) -> None:
        """Wait until no worker can still be making something. A wake counts as a restore."""
        named = list(stages)
        for stage in named + ["wake"] * ("restore" in named):
            lease = stage_lease(self.record.submission_id, stage)
            while await self._state.leases.is_held(lease):  # noqa: ASYNC110 (a lapse sends no signal)
                await asyncio.sleep(0.05)

    async def watch(self) -> NoReturn:
        """Pass progress on, and raise WithdrawnError once the stage is no longer due."""
        submission_id = self.record.submission_id
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._progress is not None:
                await self._state.journal.report(submission_id, self._progress)
            current = await self._state.records.get(submission_id)
            if current is None or not current.is_due(self.stage, self.record.generation):
                raise WithdrawnError(f"The {self.stage} stage is no longer due.")
