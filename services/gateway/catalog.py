"""Follows the records: those that are live into memory, and a little of each into the index."""

from typing import NamedTuple

from modelyard.errors import PermanentError
from modelyard.schemas.record import Record
from modelyard.services.gateway.aliases import Aliases
from modelyard.services.gateway.index import Index
from modelyard.services.gateway.listings import Listings
from modelyard.services.gateway.standings import Standings
from modelyard.state import State
from modelyard.state.record_mirror import RecordMirror


class _Live(NamedTuple):
    developer_uid: str | None
    admission_key: str


class Catalog:
    """It trails the bus by a moment. After `mirror.catch_up()` it does not.

    `serving` and `live` need only `mirror.catch_up_live()`, which is quick after a start too.
    """

    def __init__(self, state: State, index: Index) -> None:
        self.mirror = RecordMirror(state, self._note, index.write_if_due)
        self.serving: dict[str, Record] = {}
        self.deployed: dict[str, Record] = {}
        """Those that serve, and those whose service is being restored."""
        self.waiting_for_room: set[str] = set()
        self.aliases = Aliases(index)
        self.listings = Listings(index)
        self.standings = Standings(index)
        self._records = state.records
        self._live: dict[str, _Live] = {}

    def live(self, developer: str) -> dict[str, str]:
        """The ids of a developer's pending and deployed submissions, by admission key."""
        return {
            live.admission_key: submission_id
            for submission_id, live in self._live.items()
            if live.developer_uid == developer
        }

    async def find(self, submission_id: str) -> Record | None:
        return self.serving.get(submission_id) or await self._records.get(submission_id)

    async def current(self, submission_id: str) -> Record:
        if record := await self._records.get(submission_id):
            return record
        raise PermanentError("not_found", f"There is no submission {submission_id[:64]}.")

    async def id_of(self, alias: str) -> str:
        """The alias itself if nothing has it, since the operator may choose any id."""
        if alias not in self.aliases.serving and alias not in self.serving:
            await self.mirror.catch_up()
            return await self.aliases.id_of(alias) or alias
        return self.aliases.serving.get(alias, alias)

    async def for_chat(self, submission_id: str) -> Record:
        """The record of a model that is serving. Only a refusal waits on the bus."""
        record = self.serving.get(submission_id) or await self.current(submission_id)
        if not record.is_serving:
            raise PermanentError("not_deployed", record.why_not_serving)
        return record

    def _note(self, submission_id: str, record: Record | None) -> None:
        self.aliases.note(submission_id, record)
        self.listings.note(submission_id, record)
        self.standings.note(submission_id, record)
        self.serving.pop(submission_id, None)
        self.deployed.pop(submission_id, None)
        self._live.pop(submission_id, None)
        self.waiting_for_room.discard(submission_id)
        if record is None:
            return
        if record.waits_for_room:
            self.waiting_for_room.add(submission_id)
        if record.is_serving:
            self.serving[submission_id] = record
        if record.status == "deployed" and record.wants_service:
            self.deployed[submission_id] = record
        if record.status in ("pending", "deployed") and not record.is_being_torn_down:
            self._live[submission_id] = _Live(record.developer_uid, record.ledger.admission_key)
