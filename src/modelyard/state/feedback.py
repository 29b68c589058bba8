"""Thumbs up and down, with the conversations that they were given to."""

import hashlib
import json
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from operator import not_
from typing import Literal, Self

from pydantic import BaseModel, Field

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.mirror import Mirror
from modelyard.bus.tables import Table
from modelyard.schemas import editions
from modelyard.schemas.feedback import Feedback

_KEPT_SECONDS = 90 * 86_400
_MOST_READ = 1000


class Thumb(BaseModel, frozen=True):
    """Apart from its conversation, so that thumbs can be counted without reading those."""

    format_version: Literal[1] = 1
    up: bool
    edition: str | None = Field(default=None, exclude_if=not_)


class Thumbs:
    def __init__(self, link: Link, thumbs: Table[Thumb], feedback: Table[Feedback]) -> None:
        self._link = link
        self._thumbs = thumbs
        self._feedback = feedback

    @classmethod
    async def open(cls, link: Link) -> Self:
        feedback = await open_table(link, "feedback", Feedback, ttl=_KEPT_SECONDS)
        return cls(link, await open_table(link, "thumbs", Thumb), feedback)

    async def give(self, feedback: Feedback) -> None:
        """A sender's later thumb on the same conversation and edition replaces the earlier."""
        edition = feedback.edition
        whose = json.dumps([feedback.sender, feedback.conversation_id, *filter(None, [edition])])
        key = f"{feedback.submission_id}.{hashlib.sha256(whose.encode()).hexdigest()[:24]}"
        await self._feedback.change(key, lambda _: feedback)
        await self._thumbs.change(key, lambda _: Thumb(up=feedback.thumbs_up, edition=edition))

    def mirror(
        self, note: Callable[[str, Thumb | None], None], pace: Callable[[], Awaitable[None]]
    ) -> Mirror[Thumb]:
        return Mirror(self._link, "thumbs", Thumb, note, pace)

    async def latest(self, edition: str) -> list[Feedback]:
        found: deque[Feedback] = deque(maxlen=_MOST_READ)
        async for _, feedback in self._feedback.entries(f"{editions.submission_of(edition)}.*"):
            if (feedback.edition or feedback.submission_id) == edition:
                found.append(feedback)
        return list(found)

    def read(self) -> AsyncGenerator[tuple[str, Feedback]]:
        """Every model's, each with its key, the oldest first."""
        return self._feedback.entries()

    async def forget(self, sender: str | None) -> int:
        """Delete the conversations of one sender, or with None of all. The thumbs still count."""
        keys = [key async for key, each in self.read() if sender in (None, each.sender)]
        for key in keys:
            await self._feedback.delete(key)
        return len(keys)


def submission_of(thumb_key: str) -> str:
    return thumb_key.partition(".")[0]
