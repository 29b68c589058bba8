"""Follows a bucket, for readers that cannot wait on the bus."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

from nats.aio.msg import Msg
from pydantic import BaseModel

from modelyard.bus.link import Link
from modelyard.bus.streams import Stream
from modelyard.bus.tables import parse_or_pass
from modelyard.system.tasks import together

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
        self._past_ends = 0
        self._changed_since: set[str] = set()
        self.has_the_past = asyncio.Event()
        self.has_the_past.set()

    def put_off(self, revision: int) -> None:
        """Note later changes first. `follow` notes those up to `revision` beside them."""
        self.revision = self._past_ends = revision
        self.has_the_past.clear()

    async def follow(self) -> NoReturn:
        while True:
            await together([self._read_the_past(), self._read(follow=True)])

    async def catch_up(self) -> None:
        """Return once every write that was acknowledged before this call has been noted."""
        await self.has_the_past.wait()
        await self.catch_up_changes()

    async def catch_up_changes(self) -> None:
        """As `catch_up`, leaving out what was put off."""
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
                    if not self.has_the_past.is_set():
                        self._changed_since.add(change.subject)
                    await self._tell(change)

    async def _read_the_past(self) -> None:
        if not self.has_the_past.is_set():
            async with contextlib.aclosing(self._stream.read()) as past:
                async for entry in past:
                    if entry.metadata.sequence.stream > self._past_ends:
                        break
                    if entry.subject not in self._changed_since:
                        await self._tell(entry)
        self._changed_since.clear()
        self.has_the_past.set()

    async def _tell(self, entry: Msg) -> None:
        key = entry.subject.split(".", 2)[2]
        self._note(key, parse_or_pass(self._model, self._name, key, entry.data))
        if self._pace is not None:
            await self._pace()
        await asyncio.sleep(0)  # or a request would wait for a whole batch at each of its steps
