"""The rules for a submission's inference service: chosen, ready, changed, wanted and lost."""

from modelyard.schemas import events, stages
from modelyard.schemas.lifecycle import evaluation
from modelyard.schemas.lifecycle.edits import (
    Refusal,
    all_cancelled,
    announcing,
    finished,
    queued,
    stopped,
    with_fields,
    with_ledger,
)
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId


def chosen(record: Record, change: stages.ServiceChosen) -> Record | Refusal:
    if record.starting_stage is None:
        return _not_starting(record)
    return _with_service(record, change.service)


def ready(record: Record, event: events.ServiceReady) -> Record | Refusal:
    if (stage := record.starting_stage) is None:
        return _not_starting(record)
    unchecked = stage == "restore" and record.status == "pending"
    record = with_ledger(queued(record, "check") if unchecked else record, address=event.address)
    return finished(
        _with_endpoint(record, event.endpoint),
        stage,
        event,
        service=event.service,
        gpu_counts=event.gpu_counts,
    )


def changed(record: Record, change: stages.ServiceChanged) -> Record | Refusal:
    if not _counts_on_a_service(record) or ServiceId.of(record) != change.before:
        return Refusal(f"{record.submission_id} does not count on {change.before.name()}.")
    record = with_ledger(_with_service(record, change.service), address=change.address)
    record = _with_endpoint(record, change.endpoint)
    return with_fields(record, service=change.facts, gpu_counts=change.gpu_counts)


def wanted(record: Record, event: events.ServiceWanted) -> Record | Refusal:
    if not _counts_on_a_service(record):
        return Refusal(f"{record.submission_id} has no service that waits to be woken.")
    return announcing(queued(record, "wake"), event)


def lost(record: Record, event: events.ServiceLost) -> Record | Refusal:
    if event.profiler:
        return evaluation.profiler_lost(record, event)
    if not record.wants_service or event.endpoint != record.server_address:
        return Refusal(f"{record.submission_id} does not count on {event.endpoint}.")
    if record.status == "pending":
        record = all_cancelled(record, event.time)
    elif record.starting_stage == "wake":
        record = stopped(record, "wake", "cancelled", event.time)
    event = event.model_copy(update={"endpoint": record.endpoint})
    return announcing(queued(with_fields(record, endpoint=None, service=None), "restore"), event)


def _with_service(record: Record, service: ServiceId) -> Record:
    keys = dict.fromkeys((*record.ledger.shared_keys, *[service.key] * bool(service.shape)))
    return with_ledger(record, service=service, shared_keys=tuple(keys))


def _with_endpoint(record: Record, endpoint: str) -> Record:
    if record.profiles_live:
        record = with_fields(record, profiler_endpoint=endpoint)
    return with_fields(record, endpoint=endpoint)


def _counts_on_a_service(record: Record) -> bool:
    return record.wants_service and record.endpoint is not None and not record.starting_stage


def _not_starting(record: Record) -> Refusal:
    return Refusal(f"The deploy stage of {record.submission_id} is not due.")
