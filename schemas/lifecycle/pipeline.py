"""The rules for the events that take a submission from checkpoint to endpoint, and away again."""

from modelyard.schemas import events
from modelyard.schemas.editions import fingerprint
from modelyard.schemas.lifecycle import evaluation
from modelyard.schemas.lifecycle.edits import (
    Refusal,
    announcing,
    finished,
    not_due,
    out_of_service,
    queued,
    stopped,
    with_fields,
    with_ledger,
    with_run,
    with_status,
)
from modelyard.schemas.record import Record, StageError
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import STAGES, ArtifactNeeded, never_fails

_RUNS_ON = " It runs on until its files must be loaded. To redeploy it sooner, deactivate it first."


def quantized(record: Record, event: events.ModelQuantized) -> Record | Refusal:
    if refusal := not_due(record, "quantize"):
        return refusal
    edition = fingerprint(event.artifact.digest, event.formatter, event.generation_params)
    if edition != record.edition:
        record = with_ledger(_as_new(record, edition), measured_digest=event.artifact.digest)
    record = with_ledger(record, was_calibrated=event.artifact.calibration is not None)
    return finished(
        with_ledger(record, service=ServiceId(record.submission_id, record.generation)),
        "quantize",
        event,
        artifact=event.artifact,
        adapter=event.adapter,
        model=event.model,
        model_revision=event.model_revision,
        is_public=record.is_public or event.is_public,
        formatter=event.formatter,
        generation_params=event.generation_params,
    )


def _as_new(record: Record, edition: str) -> Record:
    """A redeployed folder may hold other weights, to which nothing that was earned belongs."""
    if record.generation > 1:
        began = record.generation if record.edition else 1
        record = with_ledger(record, editions=record.ledger.editions | {began: edition})
    rating = None if record.edition else record.rating
    record = with_fields(record, profile=None, family_friendly=None, rating=rating)
    return with_ledger(record, saved={})


def damaged(record: Record, event: events.ModelDamaged) -> Record | Refusal:
    if not record.wants_service:
        return Refusal(f"{record.submission_id} has no service to load its artifact.")
    if record.is_due("remake", record.generation):
        return record
    record = queued(record, "remake")
    if record.error and record.error.stage == "remake":
        record = with_fields(record, error=evaluation.first_failure(record.stages))
    return announcing(record, event)


def needed(record: Record, change: ArtifactNeeded) -> Record | Refusal:
    run = record.run_of("remake")
    if not (record.wants_service and run and run.state == "failed"):
        return Refusal(f"{record.submission_id} is not served from a damaged artifact.")
    event = events.StageFailed(stage=run.name, code=run.code, message=run.note, time=change.time)
    error = StageError(stage=event.stage, code=event.code, message=event.message)
    return announcing(_given_up(with_fields(record, error=error), event), event)


def deployed(record: Record, event: events.SubmissionDeployed) -> Record | Refusal:
    if refusal := not_due(record, "check"):
        return refusal
    known = {"profile": record.profile, "score": record.family_friendly}
    for name in event.evaluations:
        if known[name] is None:
            record = evaluation.begun(record, name)
    record = with_status(record, "deployed", "Passed the stress check.", event.time)
    return finished(record, "check", event, stress=event.stress)


def failed(record: Record, event: events.StageFailed) -> Record | Refusal:
    if event.stage not in STAGES:
        return Refusal(f"The {event.stage} stage is a later release's.")
    if never_fails(event.stage):
        return Refusal(f"The {event.stage} stage cannot fail: it goes on until it is done.")
    if refusal := not_due(record, event.stage):
        return refusal
    record = stopped(record, event.stage, "failed", event.time)
    # A service that has its weights loaded needs no artifact until it next starts.
    runs_on = event.stage == "remake" and record.is_serving and record.starting_stage is None
    message = event.message + _RUNS_ON * runs_on
    record = with_fields(
        with_run(record, event.stage, code=event.code, note=event.message),
        error=StageError(stage=event.stage, code=event.code, message=message),
        stress=event.stress or record.stress,
    )
    measured = STAGES[event.stage].evaluation
    if measured == "profile":
        record = evaluation.profiler_given_up(record)
    elif not (measured or runs_on):
        record = _given_up(record, event)
    return announcing(record, event)


def _given_up(record: Record, event: events.StageFailed) -> Record:
    return with_status(out_of_service(record, event.time), "failed", event.message, event.time)


def torndown(record: Record, event: events.SubmissionTorndown) -> Record | Refusal:
    retired = record.status_reason if record.status == "inactive" else None
    reason = " ".join(filter(None, (retired, record.ledger.teardown_reason))) or None
    return not_due(record, "teardown") or finished(
        with_status(record, "torndown", reason, event.time),
        "teardown",
        event,
        artifact=None,
        adapter=record.adapter and record.adapter.model_copy(update={"base": None}),
        endpoint=None,
        service=None,
        profiler_endpoint=None,
    )
