"""Follows the records, and remembers which are active, for votes and retirement."""

from collections.abc import Callable
from dataclasses import dataclass

from modelyard.schemas.record import Record
from modelyard.state import State
from modelyard.state.editions import Editions
from modelyard.state.record_mirror import RecordMirror
from modelyard.state.records import is_live


@dataclass(frozen=True, slots=True)
class Entry:
    ranking_group: str
    generation: int
    """The latest that has had weights."""


class Roster:
    def __init__(self, state: State) -> None:
        self._records = state.records
        self.editions = Editions(state.records, state.events)
        self.mirror = RecordMirror(state, self._note)
        self.listeners: list[Callable[[str, Record | None], None]] = []
        self.active: dict[str, Entry] = {}
        """The submissions that are deployed, or have a stage to go."""

    async def look_up(self, submission_id: str) -> Entry | None:
        """Asks the bus about a submission that is retired, or too new to have been noted."""
        if entry := self.active.get(submission_id):
            return entry
        record = await self._records.get(submission_id)
        return _entry(record) if record else None

    async def active_records(self) -> list[Record]:
        """As they are now, which may be later than what has been noted."""
        await self.mirror.catch_up_live()
        records = await self._records.each(sorted(self.active))
        return [record for record in records.values() if record is not None]

    def _note(self, submission_id: str, record: Record | None) -> None:
        if record is not None and is_live(record):
            self.active[submission_id] = _entry(record)
        else:
            self.active.pop(submission_id, None)
        for listener in self.listeners:
            listener(submission_id, record)


def _entry(record: Record) -> Entry:
    quantizing = record.generation > 1 and record.is_due("quantize", record.generation)
    return Entry(record.ranking_group, record.generation - quantizing)
