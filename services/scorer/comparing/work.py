"""One attempt at a comparison: what it has found so far, and the saving of that."""

from typing import Any

from modelyard.errors import BusyError
from modelyard.schemas.comparison import Step
from modelyard.state.comparisons import Comparisons, Entry
from modelyard.state.findings import Findings

_MOST_NOTES = 40


class OvertakenError(Exception):
    """The comparison is no longer running."""


class Work:
    def __init__(self, entry: Entry, comparisons: Comparisons, findings: Findings) -> None:
        self.entry = entry
        self.findings = findings
        self.name = entry.comparison.comparison_id
        self._comparisons = comparisons

    def show(self, **fields: Any) -> None:
        self.entry = self.entry.showing(**fields)

    def show_row(self, submission_id: str, **fields: Any) -> None:
        rows = self.entry.comparison.rows
        changed = (
            r.model_copy(update=fields) if r.submission_id == submission_id else r for r in rows
        )
        self.show(rows=tuple(changed))

    def note(self, text: str) -> None:
        notes = dict.fromkeys([*self.entry.comparison.notes, text])
        self.show(notes=tuple(notes)[:_MOST_NOTES])

    def progress(self, doing: str, done: int, total: int) -> None:
        """Cheap enough to call at any rate."""
        self.show(progress=Step(doing=doing, done=done, total=total))

    def bore_fruit(self) -> None:
        """Something has been kept, so the attempts until now do not count against it."""
        self.entry = self.entry.but(fruitless_attempts=0)

    async def set_back(self, cause: str, *, counts: bool) -> None:
        self.progress(f"Waiting to try again. {cause[:500]}", 0, 0)
        self.entry = self.entry.but(fruitless_attempts=self.entry.fruitless_attempts - (not counts))
        await self.save()

    async def save(self, *, interim: bool = False) -> None:
        """Raises OvertakenError after a cancel. Only the last save may end the running."""
        mine = self.entry

        def saved(stored: Entry) -> Entry:
            if stored.comparison.status != "running":
                raise OvertakenError
            if stored.has_enough_votes and mine.comparison.status == "voting":
                raise BusyError("concluded", "Its owner has had enough meanwhile.")
            return mine.but(has_enough_votes=stored.has_enough_votes)

        if not interim or mine.comparison.status == "running":
            await self._comparisons.change(self.name, saved)
