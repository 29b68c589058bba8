"""Leases: the sole right to some work, which lapses when its holder falls silent."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.errors import BusyError, TemporaryError
from modelyard.system.tasks import guarded

T = TypeVar("T")


class Lease(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    holder: str
    renewals: int = 0


class LeaseLostError(TemporaryError):
    def __init__(self, name: str) -> None:
        super().__init__("lease_lost", f"The worker was silent for too long to keep {name}.")


class Leases:
    """The bucket forgets an entry after `seconds`, so only the server's clock counts."""

    def __init__(self, table: Table[Lease], seconds: float) -> None:
        self._table = table
        self._seconds = seconds

    async def is_held(self, name: str) -> bool:
        return await self._table.get(name) is not None

    async def holding(
        self, name: str, work: Callable[[], Coroutine[Any, Any, T]], *, busy: str
    ) -> T:
        """Do `work` under the lease, or raise a BusyError that says `busy`.

        If the lease lapses, the work is cancelled and LeaseLostError is raised.
        """
        mine = Lease(holder=uuid.uuid4().hex)
        asked = time.monotonic()
        try:
            if await self._table.create(name, mine) != mine:
                raise BusyError("busy", busy)
            return await guarded(work(), self._keep(name, mine.holder, asked))
        finally:
            with contextlib.suppress(TimeoutError):  # it lapses by itself
                async with asyncio.timeout(2):
                    await self._table.delete(name, lambda lease: lease.holder == mine.holder)

    async def _keep(self, name: str, holder: str, renewed: float) -> NoReturn:
        def renewal(lease: Lease | None) -> Lease:
            if lease is None or lease.holder != holder:
                raise LeaseLostError(name)
            return Lease(holder=holder, renewals=lease.renewals + 1)

        while True:
            await asyncio.sleep(self._seconds / 5)
            asked = time.monotonic()
            try:
                async with asyncio.timeout(renewed + self._seconds - asked):
                    await self._table.change(name, renewal)
            except TimeoutError as error:
                raise LeaseLostError(name) from error
            renewed = asked
