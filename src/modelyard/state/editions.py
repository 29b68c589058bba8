"""Tells which edition of a submission a vote was for."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from modelyard.bus.streams import Stream
from modelyard.schemas.arena import Vote
from modelyard.schemas.editions import edition_name, fingerprint
from modelyard.schemas.events import ModelQuantized, parse_event
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.record import Record
from modelyard.schemas.stages import EditionsTraced
from modelyard.state.records import Records

Side = tuple[str, int]
"""A submission's id, and a generation of it."""


@dataclass(frozen=True)
class Editions:
    records: Records
    events: Stream

    async def named_in(self, votes: Sequence[Vote]) -> list[Vote]:
        """The votes, with the names of editions in place of ids."""
        sides = [((v.model_a, v.generation_a), (v.model_b, v.generation_b)) for v in votes]
        later = await self.later_ones({side for pair in sides for side in pair})
        return [
            vote.model_copy(update={"model_a": later.get(a, a[0]), "model_b": later.get(b, b[0])})
            if a in later or b in later
            else vote
            for vote, (a, b) in zip(votes, sides, strict=True)
        ]

    async def later_ones(self, sides: Collection[Side]) -> dict[Side, str]:
        """The edition's name, for each side that has a plain id and is not of the first."""
        redeployed = {name for name, generation in sides if generation > 1}
        records = await self.traced(filter(is_submission_id, redeployed))
        names = {
            (name, generation): edition_name(name, records[name].ledger.editions, generation)
            for name, generation in sides
            if name in records
        }
        return {side: name for side, name in names.items() if name != side[0]}

    async def traced(self, submission_ids: Iterable[str]) -> dict[str, Record]:
        """Their records, each knowing its editions."""
        found = await self.records.each(submission_ids)
        records = {name: record for name, record in found.items() if record}
        if untraced := {name for name, record in records.items() if record.has_untraced_editions}:
            told = await self._told_by_events(untraced)
            for name in untraced:
                traced = await self.records.commit(name, EditionsTraced(editions=told[name]))
                records[name] = traced if isinstance(traced, Record) else records[name]
        return records

    async def _told_by_events(self, submission_ids: Collection[str]) -> dict[str, dict[int, str]]:
        told: dict[str, dict[int, str]] = defaultdict(dict)
        async for message in self.events.read(ModelQuantized.subject):
            with contextlib.suppress(ValueError):
                event = parse_event(ModelQuantized, message.data)
                if (name := event.submission_id or "") in submission_ids:
                    at = (event.generation or 1) if told[name] else 1
                    settings = event.formatter, event.generation_params
                    told[name].setdefault(at, fingerprint(event.artifact.digest, *settings))
        return told
