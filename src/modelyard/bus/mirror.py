"""Follows a bucket, for readers that cannot wait on the bus."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

from pydantic import BaseModel

from modelyard.bus.link import Link
from modelyard.bus.streams import Stream
from modelyard.bus.tables import parse_or_pass

M = TypeVar("M", bound=BaseModel)


class Mirror(Generic[M]):
    """Tells `note` of each change to the table `name`, once and in order. None is a deletion.

    `pace` is awaited after each, so that a reader who puts work off can hold the next one back.
    """

    def __init__(
        self,
        link: Link,
        name: str,
        model: type[M],
        note: Callable[[str, M | None], object],
        pace: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.revision = 0
        self._name = name
        self._stream = Stream(link, f"KV_modelyard_{name}")
        self._model = model
        self._note = note
        self._pace = pace
        self._catching_up = asyncio.Lock()

    async def follow(self) -> NoReturn:
        while True:
            await self._read(follow=True)

    async def catch_up(self) -> None:
        """Return once every write that was acknowledged before this call has been noted."""
        latest = await self._stream.last_sequence()
        async with self._catching_up:
            if self.revision < latest:
                await self._read(follow=False)
                self.revision = max(self.revision, latest)  # the last entry may have expired

    async def _read(self, *, follow: bool) -> None:
        changes = self._stream.read(after=self.revision, follow=follow)
        async with contextlib.aclosing(changes):
            async for change in changes:
                if (revision := change.metadata.sequence.stream) > self.revision:
                    self.revision = revision
                    key = change.subject.split(".", 2)[2]
                    self._note(key, parse_or_pass(self._model, self._name, key, change.data))
                    if self._pace is not None:
                        await self._pace()
