"""Tells an event from an earlier one that had its sequence.

A power cut can take the end of the events' stream and leave what refers to it. NATS then gives
those sequences out again.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.streams import Stream
from modelyard.bus.tables import Table
from modelyard.schemas.lifecycle import Refusal, advance
from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.schemas.record import Ledger, Record
from modelyard.schemas.stages import Change


class First(BaseModel, frozen=True):
    """The event that had a sequence first. Only its receipt goes by the sequence alone."""

    format_version: Literal[1] = 1
    stamp: str


@dataclass(frozen=True)
class Place:
    """Where a request stands among those that a record has applied."""

    sequence: int
    stamp: str | None
    lost: Ledger | None = None
    """The record's ledger, if its latest request is no longer in the stream."""

    def advance(self, record: Record, change: Change) -> Record | Refusal:
        if self.lost and _latest(record.ledger) == _latest(self.lost):
            first = {"generation_sequence": 0, "request_sequence": 0, "refused_sequence": None}
            record = with_ledger(record, applied={}, last_request=None, **first)
        result = advance(record, change)
        return result if isinstance(result, Refusal) else self.noted_on(result)

    def noted_on(self, record: Record) -> Record:
        if self.stamp is None or _latest(record.ledger)[0] != self.sequence:
            return record
        return with_ledger(record, last_request=(self.sequence, self.stamp))


@dataclass(frozen=True)
class Reuse:
    events: Stream
    firsts: Table[First]

    async def place(self, sequence: int, record: Record | None) -> Place:
        own = await self.events.stamp(sequence)
        if record is None or own is None:
            return Place(sequence, own)
        highest, stamp = _latest(record.ledger)
        is_kept = highest < sequence or (
            (now := await self.events.stamp(highest)) is not None and stamp in (None, now)
        )
        return Place(sequence, own, None if is_kept else record.ledger)

    async def key(self, plain: str, sequence: int, *, is_taken: bool) -> str:
        """`plain`, which every release agrees on, unless another event has had this sequence."""
        if stamp := await self.events.stamp(sequence):
            await self.firsts.create(f"first.{plain}", First(stamp="" if is_taken else stamp))
        return await self.key_so_far(plain, sequence)

    async def key_so_far(self, plain: str, sequence: int) -> str:
        """For a reader, which writes nothing."""
        first, stamp = await self.firsts.get(f"first.{plain}"), await self.events.stamp(sequence)
        return f"{plain}-{stamp}" if first and stamp and first.stamp != stamp else plain


def _latest(ledger: Ledger) -> tuple[int, str | None]:
    """The highest sequence on the ledger, with its stamp unless an earlier release wrote it."""
    sequences = ledger.generation_sequence, ledger.request_sequence, ledger.refused_sequence or 0
    highest = max(*sequences, *ledger.applied.values())
    sequence, stamp = ledger.last_request or (highest, None)
    return highest, stamp if sequence == highest else None
