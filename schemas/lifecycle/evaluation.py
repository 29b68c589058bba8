"""The rules for the profile and the score, which never change a submission's status."""

from collections.abc import Iterable

from modelyard.schemas import events
from modelyard.schemas.lifecycle.edits import (
    Refusal,
    announcing,
    finished,
    not_due,
    queued,
    stopped,
    with_applied,
    with_fields,
    with_ledger,
)
from modelyard.schemas.record import Record, StageError
from modelyard.schemas.stages import EVALUATION_OF, StageRun


def first_failure(runs: Iterable[StageRun]) -> StageError | None:
    run = next((run for run in runs if run.state == "failed"), None)
    return StageError(stage=run.name, code=run.code, message=run.note) if run else None


def begun(record: Record, name: str) -> Record:
    others = (run for run in record.stages if EVALUATION_OF.get(run.name) != name)
    record = with_fields(record, error=first_failure(others))
    if name == "score":
        return queued(record, "score")
    # The new replica replaces any that is left, and its higher number keeps a late deleter off.
    kept = (run for run in record.stages if run.name not in ("profile", "remove_profiler"))
    record = with_fields(record, stages=tuple(kept))
    record = with_ledger(record, profiler_run=record.ledger.profiler_run + 1)
    return queued(record, "deploy_profiler")


def retry(record: Record, request: events.StageRetry) -> Record | Refusal:
    name = request.stage
    if request.sequence < record.ledger.applied.get(name, 0):
        return record
    if record.status != "deployed" or record.is_being_torn_down:
        return Refusal(record.why_not_serving)
    running = any(run.is_open and EVALUATION_OF.get(run.name) == name for run in record.stages)
    record = with_applied(record, name, request.sequence)
    return record if running else begun(record, name)


def profiler_ready(record: Record, event: events.ProfilerReady) -> Record | Refusal:
    return not_due(record, "deploy_profiler") or finished(
        with_ledger(record, profiler_device=event.device, profile_of=event.profile_of),
        "deploy_profiler",
        event,
        profiler_endpoint=event.endpoint,
    )


def profiler_lost(record: Record, event: events.ServiceLost) -> Record | Refusal:
    if not record.wants_profiler or record.profiler_endpoint != event.endpoint:
        return Refusal(f"{record.submission_id} does not count on {event.endpoint}.")
    record = with_fields(
        stopped(record, "profile", "cancelled", event.time), profiler_endpoint=None
    )
    return announcing(queued(record, "deploy_profiler"), event)


def profiler_given_up(record: Record) -> Record:
    return queued(with_fields(record, profiler_endpoint=None), "remove_profiler")


def profiled(record: Record, event: events.ModelProfiled) -> Record | Refusal:
    return not_due(record, "profile") or finished(
        with_ledger(record, profiled_as=record.profile_key),
        "profile",
        event,
        profile=event.profile,
        profiler_endpoint=None,
    )


def scored(record: Record, event: events.ModelScored) -> Record | Refusal:
    return not_due(record, "score") or finished(
        record, "score", event, family_friendly=event.family_friendly
    )
