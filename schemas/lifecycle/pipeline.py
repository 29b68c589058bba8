"""The rules for the events that take a submission from checkpoint to endpoint, and away again."""

from modelyard.schemas import events
from modelyard.schemas.lifecycle import evaluation
from modelyard.schemas.lifecycle.edits import (
    Refusal,
    announcing,
    finished,
    not_due,
    out_of_service,
    stopped,
    with_fields,
    with_ledger,
    with_run,
    with_status,
)
from modelyard.schemas.record import Record, StageError
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import STAGES, never_fails


def quantized(record: Record, event: events.ModelQuantized) -> Record | Refusal:
    if refusal := not_due(record, "quantize"):
        return refusal
    if event.artifact.digest != record.ledger.measured_digest:
        # A redeployed folder may hold other weights, of which nothing is known yet.
        record = with_fields(record, profile=None, family_friendly=None)
        record = with_ledger(record, measured_digest=event.artifact.digest, saved={})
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
    record = with_fields(
        with_run(record, event.stage, code=event.code, note=event.message),
        error=StageError(stage=event.stage, code=event.code, message=event.message),
        stress=event.stress or record.stress,
    )
    if (measured := STAGES[event.stage].evaluation) is None:
        record = with_status(
            out_of_service(record, event.time), "failed", event.message, event.time
        )
    elif measured == "profile":
        record = evaluation.profiler_given_up(record)
    return announcing(record, event)


def torndown(record: Record, event: events.SubmissionTorndown) -> Record | Refusal:
    return not_due(record, "teardown") or finished(
        with_status(record, "torndown", record.ledger.teardown_reason, event.time),
        "teardown",
        event,
        artifact=None,
        adapter=record.adapter and record.adapter.model_copy(update={"base": None}),
        endpoint=None,
        service=None,
        profiler_endpoint=None,
    )
