"""When each model was last asked for a reply, which tells an idle model from one in use."""

import time
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.schemas.stages import now

_SECONDS_BETWEEN_WRITES = 10


class LastRequest(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    time: datetime


class Activity:
    def __init__(self, table: Table[LastRequest]) -> None:
        self._table = table
        self._written: dict[str, float] = {}

    async def note_request(self, submission_id: str) -> None:
        """Writes only now and then, so a busy model costs the bus no more than a quiet one."""
        moment = time.monotonic()
        recent = moment - _SECONDS_BETWEEN_WRITES
        if self._written.get(submission_id, recent) <= recent:
            self._written = {name: then for name, then in self._written.items() if then > recent}
            self._written[submission_id] = moment
            await self._table.change(submission_id, lambda _: LastRequest(time=now()))

    async def last_request(self, submission_id: str) -> datetime | None:
        last = await self._table.get(submission_id)
        return last.time if last else None
