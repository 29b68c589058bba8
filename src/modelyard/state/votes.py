"""The votes that count: one for each battle, for good, in an order that all readers share."""

import base64
import contextlib
import hashlib
from collections.abc import AsyncGenerator
from functools import partial
from operator import not_
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.streams import Stream
from modelyard.bus.tables import Table
from modelyard.errors import BlockedError
from modelyard.schemas.arena import Vote

_PART_LENGTH = 512 * 1024  # a message holds 1 MiB


class _Part(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    last_vote: int
    stamp: str | None = Field(default=None, exclude_if=not_)
    """Of that vote, whose place another takes if a power cut loses it."""
    digest: str
    parts: int
    text: str


class Votes:
    def __init__(self, table: Table[Vote], order: Stream, summary: Table[_Part]) -> None:
        self._table = table
        self._order = order
        self._summary = summary

    @classmethod
    async def open(cls, link: Link) -> Self:
        return cls(
            await open_table(link, "votes", Vote),
            Stream(link, "KV_modelyard_votes"),
            await open_table(link, "vote_summary", _Part),
        )

    async def count(self, vote: Vote) -> None:
        """Store the vote, unless its battle has one."""
        await self._table.create(vote.battle_id, vote)

    async def has(self, battle_id: str) -> bool:
        return await self._table.get_or_pass(battle_id) is not None

    async def last_vote(self) -> int:
        """The place of the latest vote, or 0."""
        return await self._order.last_sequence()

    async def read(
        self, *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[tuple[int, Vote]]:
        """Each vote past the place `after`, with its place."""
        async with contextlib.aclosing(self._order.read(after=after, follow=follow)) as messages:
            async for message in messages:
                if message.data:  # a deletion's marker has none
                    yield message.metadata.sequence.stream, _parsed(message.data)

    async def save_summary(self, last_vote: int, data: bytes) -> None:
        """Keep what the votes up to `last_vote` add up to, so that a restart need not read them."""
        text = base64.b64encode(data).decode()
        digest = hashlib.sha256(data).hexdigest()
        starts = range(0, len(text), _PART_LENGTH)
        whole = partial(_Part, last_vote=last_vote, digest=digest, parts=len(starts))
        stamp = await self._order.stamp(last_vote)
        for number, start in enumerate(starts):
            piece = text[start : start + _PART_LENGTH]
            part = whole(stamp=stamp, text=piece)
            await self._summary.change(str(number), partial(_later, part))

    async def load_summary(self) -> tuple[int, bytes] | None:
        """None if there is none, if its writer was interrupted, or if it has lost votes."""
        head = await self._summary.get("0")
        if head is None:
            return None
        if head.stamp and (
            head.last_vote > await self.last_vote()
            or await self._order.stamp(head.last_vote) not in (None, head.stamp)
        ):
            for number in reversed(range(head.parts)):  # or it would prevail over the next
                await self._summary.delete(str(number))
            return None
        texts = [head.text]
        for number in range(1, head.parts):
            part = await self._summary.get(str(number))
            if part is None or part.digest != head.digest:
                return None
            texts.append(part.text)
        return head.last_vote, base64.b64decode("".join(texts))


def _parsed(body: bytes) -> Vote:
    try:
        return Vote.model_validate_json(body)
    except ValidationError as error:
        message = "A vote has a format that this version of modelyard does not know. Upgrade."
        raise BlockedError("unknown_format", message) from error


def _later(part: _Part, stored: _Part | None) -> _Part:
    """Writers that overlap all pick the same one, so the parts end up matching."""
    return max(part, stored or part, key=lambda each: (each.last_vote, each.digest))
