"""The small pure edits from which the lifecycle builds its next record."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from modelyard.schemas.events import Event
from modelyard.schemas.record import Outgoing, Record, Status
from modelyard.schemas.stages import STAGES, Change, Stage, StageRun, StageState


@dataclass(frozen=True)
class Refusal:
    """Why a change does not apply. The record stays as it was."""

    reason: str


def open_run(record: Record, stage: Stage) -> StageRun | Refusal:
    run = record.run_of(stage)
    if run is None or not run.is_open:
        return Refusal(f"The {stage} stage of {record.submission_id} is not due.")
    return run


def not_due(record: Record, stage: Stage) -> Refusal | None:
    run = open_run(record, stage)
    return run if isinstance(run, Refusal) else None


def with_fields(record: Record, **fields: Any) -> Record:
    return record.model_copy(update=fields)


def with_ledger(record: Record, **fields: Any) -> Record:
    return with_fields(record, ledger=record.ledger.model_copy(update=fields))


def with_applied(record: Record, kind: str, sequence: int) -> Record:
    return with_ledger(record, applied=record.ledger.applied | {kind: sequence})


def with_status(record: Record, status: Status, reason: str | None, time: datetime) -> Record:
    return with_fields(record, status=status, status_reason=reason, status_time=time)


def with_run(record: Record, stage: Stage, **fields: Any) -> Record:
    stages = (run.model_copy(update=fields) if run.name == stage else run for run in record.stages)
    return with_fields(record, stages=tuple(stages))


def queued(record: Record, stage: Stage) -> Record:
    """Make `stage` due. A run that was cut short keeps its attempts, so they stay bounded."""
    earlier = record.run_of(stage)
    attempts = earlier.fruitless_attempts if earlier and earlier.state == "cancelled" else 0
    others = (run for run in record.stages if run.name != stage)
    return with_fields(record, stages=(*others, StageRun(name=stage, attempts=attempts)))


def stopped(record: Record, stage: Stage, state: StageState, time: datetime) -> Record:
    """Stop the stage's clock, and leave it in `state`."""
    run = record.run_of(stage)
    if run is not None and run.running_since is not None:
        worked = max(0.0, (time - run.running_since).total_seconds())
        record = with_run(record, stage, seconds=(run.seconds or 0) + worked, running_since=None)
    if state in ("done", "failed", "cancelled"):
        record = with_run(record, stage, code=None, note=None, blocked_by=None)
    return with_run(record, stage, state=state)


def all_cancelled(record: Record, time: datetime) -> Record:
    for run in record.stages:
        if run.is_open:
            record = stopped(record, run.name, "cancelled", time)
    return record


def out_of_service(record: Record, time: datetime) -> Record:
    record = with_fields(record, endpoint=None, service=None, profiler_endpoint=None)
    return queued(all_cancelled(record, time), "release")


def finished(record: Record, stage: Stage, event: Change, **results: Any) -> Record:
    """End the stage with its results, make those due that follow it, and announce that."""
    saved = {other: state for other, state in record.ledger.saved.items() if other != stage}
    record = with_ledger(stopped(record, stage, "done", event.time), saved=saved)
    for follower in (name for name, kind in STAGES.items() if kind.follows == stage):
        record = queued(record, follower)
    record = with_fields(record, **results)
    return announcing(record, event) if isinstance(event, Event) else record


def announcing(record: Record, event: Event) -> Record:
    """Put `event` into the outbox, under an id that is the same whoever publishes it."""
    number = record.ledger.events_committed + 1
    event_id = f"{record.submission_id}.{record.generation}.{number}"
    envelope = {
        "event_id": event_id,
        "submission_id": record.submission_id,
        "generation": record.generation,
    }
    outgoing = Outgoing(
        event_id=event_id,
        subject=event.subject,
        body=event.model_copy(update=envelope).model_dump_json(),
        log_line=event.describe(),
    )
    return with_ledger(record, events_committed=number, outbox=(*record.ledger.outbox, outgoing))
