"""The rules for requests from outside."""

from modelyard.schemas import events, stages
from modelyard.schemas.lifecycle.edits import (
    Refusal,
    all_cancelled,
    announcing,
    out_of_service,
    queued,
    with_applied,
    with_fields,
    with_ledger,
    with_status,
)
from modelyard.schemas.record import Record
from modelyard.schemas.stages import StageRun


def deactivate(record: Record, request: events.SubmissionDeactivate) -> Record | Refusal:
    if record.status == "inactive":
        return record
    if record.status != "deployed" or record.is_being_torn_down:
        state = "being torn down" if record.is_being_torn_down else record.status
        cure = " To stop it, tear it down." if state == "pending" else ""
        return Refusal(
            f"{record.submission_id} is {state}; only a deployed model can be deactivated.{cure}"
        )
    record = out_of_service(record, request.time)
    record = with_status(record, "inactive", request.reason, request.time)
    return announcing(record, events.SubmissionDeactivated(reason=request.reason))


def redeploy(record: Record, request: events.SubmissionRedeploy) -> Record | Refusal:
    if record.is_being_torn_down:
        return Refusal(f"{record.submission_id} is being torn down. Redeploy it once that is done.")
    if record.status in ("pending", "deployed"):
        return Refusal(f"{record.submission_id} is already {record.status}.")
    if request.sequence <= record.ledger.request_sequence:
        return Refusal(f"A later request for {record.submission_id} has overtaken this one.")
    if record.generation == 1:
        record = with_ledger(record, editions={1: record.edition or ""})
    record = with_fields(
        with_status(record, "pending", "Redeployed on request.", request.time),
        generation=record.generation + 1,
        stages=(StageRun(name="quantize"),),
        error=None,
        stress=None,
    )
    return with_ledger(record, generation_sequence=request.sequence, teardown_reason=None)


def teardown(record: Record, request: events.SubmissionTeardown) -> Record:
    if record.status == "torndown" or record.is_being_torn_down:
        return record
    record = queued(all_cancelled(record, request.time), "teardown")
    return with_ledger(record, teardown_reason=request.reason)


def pin(record: Record, request: events.SubmissionPin) -> Record:
    if request.sequence < record.ledger.applied.get("pin", 0):
        return record
    return with_applied(with_fields(record, pinned=request.pinned), "pin", request.sequence)


def refused(record: Record, change: stages.RequestRefused) -> Record | Refusal:
    if record.ledger.has_applied(change.sequence):
        return Refusal("Another service has applied the request.")
    return with_ledger(record, refused_sequence=change.sequence)
