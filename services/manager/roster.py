"""Follows the records, and remembers which are active, for votes and retirement."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from modelyard.schemas.record import Record
from modelyard.state.records import Records


@dataclass(frozen=True, slots=True)
class Entry:
    ranking_group: str
    generation: int


class Roster:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.active: dict[str, Entry] = {}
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
        """Asks the bus about a submission that is retired, or too new to have been noted."""
        if entry := self.active.get(submission_id):
            return entry
        record = await self._records.get(submission_id)
        return _entry(record) if record else None

    async def active_records(self) -> list[Record]:
        """As they are now, which may be later than what has been noted."""
        records = [await self._records.get(submission_id) for submission_id in sorted(self.active)]
        return [record for record in records if record is not None]

    def _note(self, record: Record) -> None:
        if record.status == "deployed" or not record.is_settled:
            self.active[record.submission_id] = _entry(record)
        else:
            self.active.pop(record.submission_id, None)


def _entry(record: Record) -> Entry:
    return Entry(record.ranking_group, record.generation)
