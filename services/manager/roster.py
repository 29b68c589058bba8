"""Follows the records, and remembers the little of each that votes and retirement need."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from modelyard.bus.records import Records
from modelyard.schemas.arena import Rating
from modelyard.schemas.record import Record


@dataclass(frozen=True, slots=True)
class Entry:
    ranking_group: str
    generation: int
    rating: Rating | None


class Roster:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.entries: dict[str, Entry] = {}
        self.active: set[str] = set()
        """The submissions that are deployed, or have a stage to go."""

    async def read(self, listeners: Iterable[Callable[[Record], None]], *, follow: bool) -> None:
        async with contextlib.aclosing(self._records.scan(follow=follow)) as records:
            async for record in records:
                self._note(record)
                for listener in listeners:
                    listener(record)

    async def follow(self, listeners: Iterable[Callable[[Record], None]]) -> NoReturn:
        while True:
            await self.read(listeners, follow=True)

    async def look_up(self, submission_id: str) -> Entry | None:
        """Asks the bus about a submission that is too new to have been noted."""
        if entry := self.entries.get(submission_id):
            return entry
        record = await self._records.get(submission_id)
        return _entry(record) if record else None

    async def active_records(self) -> list[Record]:
        """As they are now, which may be later than what has been noted."""
        records = [await self._records.get(submission_id) for submission_id in sorted(self.active)]
        return [record for record in records if record is not None]

    def _note(self, record: Record) -> None:
        self.entries[record.submission_id] = _entry(record)
        if record.status == "deployed" or not record.is_settled:
            self.active.add(record.submission_id)
        else:
            self.active.discard(record.submission_id)


def _entry(record: Record) -> Entry:
    return Entry(record.ranking_group, record.generation, record.rating)
