"""A little of every record in memory, and the whole of those that are serving."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from modelyard.arena.leaderboard import Row, leaderboard
from modelyard.bus import Bus
from modelyard.bus.mirror import Mirror
from modelyard.errors import PermanentError
from modelyard.schemas.record import Record, Status
from modelyard.schemas.stages import Stage


@dataclass(frozen=True, slots=True)
class Listing:
    """What lists, the leaderboard and the quota read of a record."""

    submission_id: str
    developer_uid: str | None
    timestamp: datetime
    status: Status
    stage: Stage | None
    reward_repo: str | None
    model_num_parameters: int | None
    admission_key: str
    is_live: bool
    row: Row

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(
            submission_id=record.submission_id,
            developer_uid=record.developer_uid,
            timestamp=record.timestamp,
            status=record.status,
            stage=record.stage,
            reward_repo=record.reward_repo,
            model_num_parameters=record.model_num_parameters,
            admission_key=record.ledger.admission_key,
            is_live=record.status in ("pending", "deployed") and not record.is_being_torn_down,
            row=leaderboard([record])[0],
        )


class Catalog:
    """It trails the bus by a moment. After `mirror.catch_up()` it does not."""

    def __init__(self, bus: Bus) -> None:
        self.mirror = Mirror(bus.link, "records", Record, self._note)
        self.listings: dict[str, Listing] = {}
        self.serving: dict[str, Record] = {}
        self._records = bus.records
        self._by_developer: defaultdict[str | None, dict[str, Listing]] = defaultdict(dict)

    def of_developer(self, developer_uid: str) -> Collection[Listing]:
        return self._by_developer[developer_uid].values()

    async def find(self, submission_id: str) -> Listing | None:
        """Only an unknown id waits on the bus."""
        if submission_id not in self.listings:
            await self.mirror.catch_up()
        return self.listings.get(submission_id)

    async def current(self, submission_id: str) -> Record:
        if record := await self._records.get(submission_id):
            return record
        raise PermanentError("not_found", f"There is no submission {submission_id[:64]}.")

    async def for_chat(self, submission_id: str) -> Record:
        """The record of a model that is serving. Only a refusal waits on the bus."""
        record = self.serving.get(submission_id) or await self.current(submission_id)
        if not record.is_serving:
            raise PermanentError("not_deployed", record.why_not_serving)
        return record

    def _note(self, submission_id: str, record: Record | None) -> None:
        self.serving.pop(submission_id, None)
        if record is None:
            if gone := self.listings.pop(submission_id, None):
                del self._by_developer[gone.developer_uid][submission_id]
            return
        listing = self.listings[submission_id] = Listing.of(record)
        self._by_developer[record.developer_uid][submission_id] = listing
        if record.is_serving:
            self.serving[submission_id] = record
