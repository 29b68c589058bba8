"""Every record, in memory."""

from collections import defaultdict
from collections.abc import Collection

from modelyard.bus.link import Link
from modelyard.bus.mirror import Mirror
from modelyard.errors import PermanentError
from modelyard.schemas.record import Record


class Catalog:
    """It trails the bus by a moment. After `mirror.catch_up()` it does not."""

    def __init__(self, link: Link) -> None:
        self.mirror = Mirror(link, "records", Record, self._note)
        self.records: dict[str, Record] = {}
        self.serving: dict[str, Record] = {}
        self._by_developer: defaultdict[str | None, dict[str, Record]] = defaultdict(dict)

    def of_developer(self, developer_uid: str) -> Collection[Record]:
        return self._by_developer[developer_uid].values()

    async def find(self, submission_id: str) -> Record | None:
        """The record as of some moment. Only an unknown id waits on the bus."""
        if submission_id not in self.records:
            await self.mirror.catch_up()
        return self.records.get(submission_id)

    async def current(self, submission_id: str) -> Record:
        await self.mirror.catch_up()
        if record := self.records.get(submission_id):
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
            if gone := self.records.pop(submission_id, None):
                del self._by_developer[gone.developer_uid][submission_id]
            return
        self.records[submission_id] = record
        self._by_developer[record.developer_uid][submission_id] = record
        if record.is_serving:
            self.serving[submission_id] = record
