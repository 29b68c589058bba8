"""Retires models one at a time, whatever the number of replicas.

A verdict is stored by compare-and-swap before it is published, and the next is not sought until
the record shows it. So no verdict rests on a model that another verdict is taking away.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.schemas.events import StageRetry, SubmissionDeactivate
from modelyard.schemas.record import Record
from modelyard.services.manager.capacity import Demand
from modelyard.services.manager.idleness import Idleness
from modelyard.services.manager.rating import Rater
from modelyard.services.manager.retirement_rules import (
    Decision,
    is_under_floor,
    may_retire,
    next_to_retire,
)
from modelyard.services.manager.roster import Roster
from modelyard.settings import Settings
from modelyard.state.records import Records
from modelyard.system.threads import off_loop

_KEY = "latest"


class LatestDecision(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    number: int = 0
    verdict: Decision | None = None


class Retirement:
    def __init__(
        self,
        table: Table[LatestDecision],
        records: Records,
        roster: Roster,
        rater: Rater,
        idleness: Idleness,
        settings: Settings,
    ) -> None:
        self._table = table
        self._records = records
        self._roster = roster
        self._rater = rater
        self._idleness = idleness
        self._settings = settings
        self._demand = Demand()
        self._stayed: tuple[int, float] | None = None

    async def review(self) -> None:
        # Read before the records, so the swap below fails if a verdict has come since.
        latest = await self._table.get(_KEY) or LatestDecision()
        records = await self._roster.active_records()
        serving = [record for record in records if record.is_serving]
        counting = serving if self._settings.idle_lifetime_seconds else []
        idle_seconds = await self._idleness.advance(counting)
        turned_away = self._demand.turned_away(records, latest.number)
        await self._score_again(serving)
        if not await self._is_closed(latest, serving) or (fit := self._rater.fit) is None:
            return
        verdict = await off_loop(
            partial(next_to_retire, serving, fit, idle_seconds, turned_away, self._settings)
        )
        if verdict is None and latest.verdict is None:
            return
        following = LatestDecision(number=latest.number + (verdict is not None), verdict=verdict)
        stored = await self._table.change(
            _KEY, lambda current: following if current in (None, latest) else current or latest
        )
        if stored == following and verdict is not None:
            await self._publish(verdict)

    async def _is_closed(self, latest: LatestDecision, serving: Sequence[Record]) -> bool:
        """Whether the latest verdict is dealt with. If it is not, this moves it on."""
        if (verdict := latest.verdict) is None:
            return True
        record = await self._records.get(verdict.submission_id)
        if record is None or record.generation != verdict.generation:
            return True
        if record.status != "deployed" or record.is_being_torn_down:
            return all(other.submission_id != record.submission_id for other in serving)
        if may_retire(record, serving):
            await self._publish(verdict)  # its author may have died before that
            return False
        # It was pinned since, or has become the last. Its request may yet be on its way.
        if self._stayed is None or self._stayed[0] != latest.number:
            self._stayed = latest.number, time.monotonic()
        return time.monotonic() - self._stayed[1] >= self._settings.lease_seconds

    async def _publish(self, verdict: Decision) -> None:
        event_id = f"{verdict.submission_id}.{verdict.generation}.retired"
        await self._records.publish(SubmissionDeactivate(event_id=event_id, **dict(verdict)))

    async def _score_again(self, serving: Sequence[Record]) -> None:
        """A redeployed model is held to the floor by a new score, and not by its old one."""
        for record in serving:
            low = is_under_floor(record, self._settings.family_friendly_floor)
            if low and not record.pinned and record.run_of("score") is None:
                await self._records.publish(
                    StageRetry(
                        event_id=f"{record.submission_id}.{record.generation}.rescore",
                        submission_id=record.submission_id,
                        generation=record.generation,
                        stage="score",
                    )
                )
