"""On one machine, profiles and scores take turns, since each would slow and skew the others."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from modelyard.bus.leases import Leases
from modelyard.settings import Settings

T = TypeVar("T")

TURN = "turn.evaluation"


async def in_turn(
    leases: Leases, settings: Settings, work: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    """Do `work` now, or raise BusyError if it is another evaluation's turn."""
    if not settings.evaluations_take_turns:
        return await work()
    return await leases.holding(TURN, work, busy="Profiles and scores take turns on one machine.")
