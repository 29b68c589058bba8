"""A bucket for secrets, which outlast a restart of NATS and are wiped from its disk when used."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from nats.js import api
from nats.js.errors import APIError, NotFoundError
from pydantic import BaseModel

from modelyard.bus.layout import ensure_bucket
from modelyard.bus.link import Link
from modelyard.bus.tables import Table

M = TypeVar("M", bound=BaseModel)


class Secrets(Table[M]):
    """Release 0.1.0 made this bucket in memory. Such a one is used until `move_to_disk` ends it."""

    def __init__(self, link: Link, name: str, model: type[M], ttl: float) -> None:
        super().__init__(link, f"modelyard_{name}", model)
        self.ensure = partial(ensure_bucket, link, name, ttl=ttl, erasable=True)

    async def is_in_memory(self) -> bool:
        return (await self.ensure()).storage == api.StorageType.MEMORY

    async def move_to_disk(self) -> None:
        """Only while it is empty. One process at a time may call this."""
        if await self.is_in_memory() and not [key async for key, _ in self.entries()]:
            with contextlib.suppress(NotFoundError):
                await self._link.patiently(self.stream.delete)
            await self.ensure()

    async def delete(self, key: str, only_if: Callable[[M], bool] = lambda _: True) -> None:
        current, revision, _ = await self._read(key)
        if current is not None and only_if(current) and not await self._erase(revision):
            await super().delete(key, only_if)

    async def _stored(self, key: str) -> tuple[int, bytes]:
        await self.ensure()  # a bucket in memory is gone after a restart
        return await super()._stored(key)

    async def _swap(self, key: str, body: bytes, revision: int) -> bool:
        erased = revision and await self._erase(revision)
        return await super()._swap(key, body, 0 if erased else revision)

    async def _erase(self, revision: int) -> bool:
        """NATS overwrites the bytes. False if they are gone already, or the bucket forbids it."""
        try:
            return await self._link.patiently(
                partial(self._link.jetstream.delete_msg, self.stream.name, revision)
            )
        except APIError:
            return False
