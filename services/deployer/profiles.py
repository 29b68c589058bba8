"""Finds a profile that holds for a submission without being measured again."""

from modelyard.errors import BusyError
from modelyard.schemas.record import Record
from modelyard.state import State


async def profiled_alike(state: State, record: Record) -> str | None:
    """The id of a submission that has such a profile. Raises BusyError while one is getting it."""
    asked_for = record.ledger.applied.get("profile", 0) > record.ledger.generation_sequence
    if asked_for or record.artifact is None or record.profile_key is None:
        return None
    usage = await state.artifacts.usage(record.artifact.digest)
    found = await state.records.each(usage.users if usage else ())
    others = [it for it in found.values() if it and it.submission_id != record.submission_id]
    for other in others:
        if other.profile and other.ledger.profiled_as == record.profile_key:
            return other.submission_id
    if any(_is_ahead(other, record) for other in others if other.profile_key == record.profile_key):
        raise BusyError("profiling", "The same is being profiled, and both will use the result.")
    return None


def _is_ahead(other: Record, record: Record) -> bool:
    earlier = (other.status_time, other.submission_id) < (record.status_time, record.submission_id)
    return other.wants_profiler and (earlier or other.profiler_endpoint is not None)
