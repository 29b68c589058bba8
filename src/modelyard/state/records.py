"""The records, and the one way to change one: commit, then publish."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable

from modelyard.bus.streams import Stream
from modelyard.bus.tables import Table
from modelyard.schemas.events import Event, StageFailed, TeardownBlocked
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.lifecycle import Refusal, advance
from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.schemas.record import Outgoing, Record
from modelyard.schemas.stages import Change
from modelyard.state.checkpoint import CHECKPOINT_KEY, NEWEST_KEPT, Checkpoint, newest_of
from modelyard.state.journal import Journal, Level, LogLine
from modelyard.system.tasks import for_each

HEAD_START_SECONDS = 0.5
"""What an event's author gets before another service steps in. The stream would drop a second
copy, but a plain subscriber would see it."""

_ALARMING = (StageFailed.subject, TeardownBlocked.subject)
_READS_AT_ONCE = 32


def is_live(record: Record) -> bool:
    return record.status == "deployed" or not record.is_settled


class _RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Records:
    def __init__(
        self, table: Table[Record], events: Stream, journal: Journal, checkpoints: Table[Checkpoint]
    ) -> None:
        self.stream = table.stream
        self._checkpoints = checkpoints
        self._table = table
        self._events = events
        self._journal = journal

    async def get(self, submission_id: str) -> Record | None:
        return await self._table.get(submission_id) if is_submission_id(submission_id) else None

    async def create(self, record: Record) -> Record:
        """Store a first record, unless its id is taken. Returns whichever has the id."""
        return await self._table.create(record.submission_id, record)

    async def scan(
        self, submission_id: str = ">", *, follow: bool = False
    ) -> AsyncGenerator[Record]:
        """Every record, or one. A record that changes meanwhile comes again."""
        async with contextlib.aclosing(
            self._table.entries(submission_id, follow=follow)
        ) as entries:
            async for _, record in entries:
                yield record

    async def newest(self, limit: int, skip: int = 0) -> tuple[list[Record], int]:
        """A page of the records, the last submitted first, and how many there are in all."""
        kept = await self.checkpoint() if skip + limit <= NEWEST_KEPT else None
        times = dict(kept.newest) if kept else {}
        async for key, record in self._table.entries(after=kept.revision if kept else 0):
            times[key] = record.timestamp.timestamp()
        page = await self.each(list(newest_of(times, skip + limit))[skip:])
        return [record for record in page.values() if record], await self.stream.count()

    async def live(self) -> list[Record]:
        """Those that are deployed, or have a stage to go."""
        kept = await self.checkpoint() or Checkpoint()
        found = await self.each(kept.live)
        async for key, record in self._table.entries(after=kept.revision):
            found[key] = record if is_live(record) else None
        return [record for record in found.values() if record and is_live(record)]

    async def each(self, submission_ids: Iterable[str]) -> dict[str, Record | None]:
        """In the order given. One in a later format is None."""
        found: dict[str, Record | None] = dict.fromkeys(submission_ids)

        async def read(submission_id: str) -> None:
            found[submission_id] = await self._table.get_or_pass(submission_id)

        await for_each(list(filter(is_submission_id, found)), read, _READS_AT_ONCE)
        return found

    async def checkpoint(self) -> Checkpoint | None:
        """None, too, if it is ahead of the records, which a power cut can leave it."""
        kept = await self._checkpoints.get_or_pass(CHECKPOINT_KEY)
        return kept if kept and kept.revision <= await self.stream.last_sequence() else None

    async def drop_lost_checkpoint(self) -> None:
        """Before the records catch up with its revision, and it passes for one of theirs."""
        kept = await self._checkpoints.get_or_pass(CHECKPOINT_KEY)
        if kept and kept.revision > await self.stream.last_sequence():
            await self._checkpoints.delete(CHECKPOINT_KEY)

    async def amend(self, submission_id: str, edit: Callable[[Record], Record]) -> None:
        """For a repair, which the lifecycle has no rule for."""
        if record := await self.get(submission_id):
            await self._table.change(submission_id, lambda current: edit(current or record))

    async def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        await self._checkpoints.change(CHECKPOINT_KEY, lambda _: checkpoint)

    async def commit(
        self,
        submission_id: str,
        change: Change,
        rule: Callable[[Record, Change], Record | Refusal] = advance,
    ) -> Record | Refusal:
        """Apply `change` by the lifecycle's rules, then publish the events that it brings."""

        earlier: tuple[Outgoing, ...] = ()

        def apply(record: Record | None) -> Record:
            nonlocal earlier
            if record is None:
                raise _RefusedError(Refusal(f"There is no submission {submission_id}."))
            result = rule(record, change)
            if isinstance(result, Refusal):
                raise _RefusedError(result)
            earlier = record.ledger.outbox
            return result

        try:
            record = await self._table.change(submission_id, apply)
        except _RefusedError as refused:
            return refused.refusal
        await self._send(record, [each for each in record.ledger.outbox if each not in earlier])
        return record

    async def send_outbox(self, record: Record) -> None:
        """Publish the events on this record that whoever committed them has failed to."""
        if record.ledger.outbox:
            await asyncio.sleep(HEAD_START_SECONDS)
            current = await self.get(record.submission_id) or record
            await self._send(
                record, [each for each in record.ledger.outbox if each in current.ledger.outbox]
            )

    async def _send(self, record: Record, sent: list[Outgoing]) -> None:
        for outgoing in sent:
            level: Level = "ERROR" if outgoing.subject in _ALARMING else "INFO"
            line = LogLine(level=level, entry=outgoing.log_line)
            await self._journal.write(record.submission_id, line, once=outgoing.event_id)
            body = outgoing.body.encode()
            await self._events.append(outgoing.subject, body, message_id=outgoing.event_id)

        def cleared(current: Record | None) -> Record:
            current = current or record
            unsent = tuple(outgoing for outgoing in current.ledger.outbox if outgoing not in sent)
            return with_ledger(current, outbox=unsent)

        if sent:
            await self._table.change(record.submission_id, cleared)

    async def publish(self, event: Event) -> None:
        """Publish an event that has nothing to commit. Its `event_id`, if any, makes it once."""
        event_id = event.event_id or uuid.uuid4().hex
        body = event.model_copy(update={"event_id": event_id}).model_dump_json().encode()
        await self._events.append(event.subject, body, message_id=event_id)
