"""Takes up what the services would pass over once NATS has lost the end of a stream.

That happens only while it is away, so this looks at each start, and after each reconnect.
"""

import contextlib
from collections.abc import Awaitable, Callable
from datetime import datetime

from modelyard.bus.consumers import positions
from modelyard.schemas.events import EVENTS, BattleVoted, Request, parse_event
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.record import Record
from modelyard.state import State
from modelyard.state.intake import Envelope
from modelyard.state.votes import Votes

_LATEST_EVENTS = 1000
_TAKEN_UP = {kind.subject: kind for kind in EVENTS if issubclass(kind, Request | BattleVoted)}


class Recovery:
    def __init__(
        self, state: State, votes: Votes, count: Callable[[BattleVoted], Awaitable[None]]
    ) -> None:
        self._state = state
        self._votes = votes
        self._count = count
        self._reconnects = -1
        self._look_after: int | None = None
        self._last_vote = 0
        self._rated_later: dict[str, int] = {}

    def note(self, submission_id: str, record: Record | None) -> None:
        if record and record.rating and record.rating.last_vote > self._last_vote:
            self._rated_later[submission_id] = record.rating.last_vote

    async def take_up_passed_events(self) -> None:
        """A consumer counts an event as done if a lost one had its sequence."""
        events, reconnects = self._state.events, self._state.link.reconnects
        if reconnects == self._reconnects and self._look_after is None:
            return
        done: dict[str, int] = {}
        for position in (await positions(events)).values():
            done[position.subject] = max(position.done, done.get(position.subject, 0))
        last = await events.last_sequence()
        after = self._look_after if reconnects == self._reconnects else None
        after = max(0, last - _LATEST_EVENTS) if after is None else after
        async with contextlib.aclosing(events.read(after=after)) as messages:
            async for message in messages:
                sequence = message.metadata.sequence.stream
                if message.subject in _TAKEN_UP and sequence <= done.get(message.subject, 0):
                    envelope = Envelope(message.subject, message.data, sequence)
                    await self._take_up(envelope, message.metadata.timestamp)
        is_any_ahead = max(done.values(), default=0) > last
        self._reconnects, self._look_after = reconnects, last if is_any_ahead else None

    async def drop_ratings_of_lost_votes(self) -> None:
        """They would stand, as newer than any fit, until as many votes had been cast again."""
        if not (rated := dict(self._rated_later)):
            return
        last = self._last_vote = await self._votes.last_vote()
        for submission_id, last_vote in rated.items():
            if last_vote > last:
                await self._state.records.amend(submission_id, lambda it: _unrated(it, last))
            if self._rated_later[submission_id] == last_vote:
                del self._rated_later[submission_id]

    async def _take_up(self, envelope: Envelope, stored: datetime) -> None:
        try:
            event = parse_event(_TAKEN_UP[envelope.subject], envelope.body)
        except ValueError:
            return
        if isinstance(event, Request):
            await self._state.intake.accept(envelope, event, final=True)
        elif isinstance(event, BattleVoted) and not await self._votes.has(event.battle_id):
            # One that did not count at its time must not count for what has come since.
            sides = await self._state.records.each((event.model_a, event.model_b))
            if all(side and side.status_time < stored for side in sides.values()):
                await self._count(event)


def _unrated(record: Record, last_vote: int) -> Record:
    is_lost = record.rating is not None and record.rating.last_vote > last_vote
    return with_fields(record, rating=None) if is_lost else record
