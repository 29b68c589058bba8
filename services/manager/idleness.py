"""Measures how long each model has gone without a request, while a manager was there to see."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.schemas.record import Record
from modelyard.schemas.stages import now
from modelyard.state.activity import Activity

_UNNOTED_SECONDS = 10
"""Requests that follow a noted one this closely leave no trace."""


class Quiet(BaseModel, frozen=True):
    generation: int
    last_request: datetime | None
    seconds: float


class IdleClock(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    time: datetime
    models: dict[str, Quiet]


class Idleness:
    """The clock is on the bus, so replicas share it and a restart does not set it back."""

    def __init__(self, table: Table[IdleClock], activity: Activity, round_seconds: float) -> None:
        self._table = table
        self._activity = activity
        # A longer gap between rounds means that the stack was down, or the machine asleep.
        self._longest_step = 2 * round_seconds

    async def advance(self, serving: Sequence[Record]) -> dict[str, float]:
        """The idle seconds of each model. One that is being evaluated is not idle."""
        begun = {}
        for record in serving:
            if record.is_settled:
                last = await self._activity.last_request(record.submission_id)
                begun[record.submission_id] = Quiet(
                    generation=record.generation,
                    last_request=last,
                    seconds=-_UNNOTED_SECONDS if last and last >= record.status_time else 0,
                )

        def advanced(clock: IdleClock | None) -> IdleClock:
            time, models = now(), dict(begun)
            clock = clock or IdleClock(time=time, models={})
            step = min(max((time - clock.time).total_seconds(), 0), self._longest_step)
            for name, new in begun.items():
                old = clock.models.get(name)
                if old and (old.generation, old.last_request) == (new.generation, new.last_request):
                    models[name] = old.model_copy(update={"seconds": old.seconds + step})
            return IdleClock(time=time, models=models) if models or clock.models else clock

        clock = await self._table.change("clock", advanced)
        return {name: quiet.seconds for name, quiet in clock.models.items()}
