"""Work that takes turns, since each would slow and skew the others."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from modelyard.bus.leases import Leases
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.settings import Settings

T = TypeVar("T")

TURN = "turn.evaluation"


def load_lease(record: Record) -> str:
    """Held by the stress check or the comparison that is sending to its service."""
    return f"check.{ServiceId.of(record).place}"


def compared_first_lease(submission_id: str) -> str:
    """Its stress check waits while this is held, so that no answer waits for the check."""
    return f"compared.{submission_id}"


async def in_turn(
    leases: Leases, settings: Settings, work: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    """Do `work` now, or raise BusyError if it is another evaluation's turn."""
    if not settings.evaluations_take_turns:
        return await work()
    return await leases.holding(TURN, work, busy="Profiles and scores take turns on one machine.")
