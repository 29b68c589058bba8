"""Every revision that each record has had, as it was stored."""

import json
from collections import defaultdict
from dataclasses import dataclass

from modelyard.schemas.record import Record
from tests.chaos.patience import insist


@dataclass(frozen=True)
class Revision:
    record: Record
    stored: dict
    """With what this release does not know."""
    time: float
    """By the true clock, which is that of NATS."""


class History:
    def __init__(self, stream):
        self.revisions, self.last = defaultdict(list), None
        self._stream = stream

    def records(self):
        return [revisions[-1].record for revisions in self.revisions.values()]

    async def follow(self, on_change):
        """`on_change` gets a record's revisions so far, once for each."""

        async def read():
            after = self.last[0] if self.last else 0
            async for message in self._stream.read(after=after, follow=True):
                record = Record.model_validate_json(message.data, extra="ignore")
                time = message.metadata.timestamp.timestamp()
                revisions = self.revisions[record.submission_id]
                revisions.append(Revision(record, json.loads(message.data), time))
                self.last = message.metadata.sequence.stream, message.data
                await on_change(revisions)

        await insist(read)
