"""Follows the records for a service: the live ones first, and the past in the background."""

from collections.abc import Awaitable, Callable

from modelyard.bus.mirror import Mirror
from modelyard.schemas.record import Record
from modelyard.state import State

_MOST_BEHIND = 3000  # changes, which take about a second to read


class RecordMirror(Mirror[Record]):
    def __init__(
        self,
        state: State,
        note: Callable[[str, Record | None], object],
        pace: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(state.link, "records", Record, note, pace)
        self._records = state.records
        self._has_the_live = False

    async def resume(self) -> None:
        """Note the live records, if a recent checkpoint names them. `follow` reads the rest."""
        kept, latest = await self._records.checkpoint(), await self._stream.last_sequence()
        if kept is None or latest - kept.revision > _MOST_BEHIND:
            return self.put_off(latest)
        for submission_id, record in (await self._records.each(kept.live)).items():
            self._note(submission_id, record)
        self.put_off(kept.revision)
        self._has_the_live = True
        return await self.catch_up_changes()

    async def catch_up_live(self) -> None:
        """As `catch_up`, for the live records. It waits for the past only with no checkpoint."""
        await (self.catch_up_changes() if self._has_the_live else self.catch_up())
