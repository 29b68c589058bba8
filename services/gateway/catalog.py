"""Follows the records: those that are serving into memory, and a little of each into the index."""

from modelyard.bus import Bus
from modelyard.bus.mirror import Mirror
from modelyard.errors import PermanentError
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.record import Record
from modelyard.services.gateway.index import Index
from modelyard.services.gateway.listings import Listings, Summary
from modelyard.services.gateway.standings import Standings


class Catalog:
    """It trails the bus by a moment. After `mirror.catch_up()` it does not."""

    def __init__(self, bus: Bus, index: Index) -> None:
        self.mirror = Mirror(bus.link, "records", Record, self._note, index.make_room)
        self.serving: dict[str, Record] = {}
        self.listings = Listings(index)
        self.standings = Standings(index)
        self._records = bus.records

    async def find(self, submission_id: str) -> Record | Summary | None:
        """Only an unknown id waits on the bus."""
        if not is_submission_id(submission_id):
            return None
        return (
            self.serving.get(submission_id)
            or await self.listings.get(submission_id)
            or await self._records.get(submission_id)
        )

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
        if record is not None and record.is_serving:
            self.serving[submission_id] = record
        self.listings.note(submission_id, record)
        self.standings.note(submission_id, record)
