"""Keeps each developer within their quota of live models, however many replicas they race."""

import contextlib
import hashlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Literal, Self, TypeVar

from pydantic import BaseModel

from modelyard.bus.layout import open_table
from modelyard.bus.tables import Table
from modelyard.errors import ModelyardError, PermanentError
from modelyard.schemas.events import Request
from modelyard.schemas.keys import Key
from modelyard.schemas.record import Record
from modelyard.schemas.stages import now
from modelyard.services.gateway.catalog import Catalog
from modelyard.state import State
from modelyard.state.intake import Envelope

R = TypeVar("R", bound=Request)

_ABANDONED_AFTER = timedelta(hours=1)
"""A gateway can die between holding a place and sending its request."""


class Hold(BaseModel, frozen=True):
    """A place in the quota for a request that no record may show yet."""

    receipt_key: str
    submission_id: str | None
    time: datetime


class Holds(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    changes: int = 0
    holds: tuple[Hold, ...] = ()


class _OvertakenError(Exception):
    pass


class Quota:
    def __init__(self, state: State, catalog: Catalog, table: Table[Holds], usual: int) -> None:
        self._receipts = state.intake.receipts
        self._catalog = catalog
        self._table = table
        self._usual = usual

    @classmethod
    async def open(cls, state: State, catalog: Catalog, usual: int) -> Self:
        return cls(
            state, catalog, await open_table(state.link, "quotas", Holds, edited=["holds"]), usual
        )

    def limit(self, key: Key) -> int | None:
        if key.role != "developer":
            return None
        return self._usual if key.live_models is None else key.live_models

    async def require_room(self, key: Key) -> None:
        """Refuse before a long upload what `within` would refuse after it."""
        await self._catalog.mirror.catch_up_live()
        if (limit := self.limit(key)) is not None and len(self._catalog.live(key.name)) >= limit:
            raise _no_room(key, limit)

    async def within(self, key: Key, request: R, send: Callable[[R], Awaitable[Record]]) -> Record:
        """Send a request that makes a model live, if the key has room for it."""
        async with self.holding(key, [request]) as queue:
            return await send(next(queue))

    @contextlib.asynccontextmanager
    async def holding(self, key: Key, requests: Sequence[R]) -> AsyncIterator[Iterator[R]]:
        """Places for all the requests or for none. Send each as it is taken from the queue."""
        limit = self.limit(key)
        if limit is None or not requests:
            yield iter(requests)
            return
        requests = [each.model_copy(update={"event_id": uuid.uuid4().hex}) for each in requests]
        holds, queue = [_hold_for(request) for request in requests], iter(requests)
        await self._take(key, holds, limit)
        try:
            yield queue
        except ModelyardError as error:
            # After any other error, the last request that was sent may still be queued.
            unused = len(list(queue)) + isinstance(error, PermanentError)
            if unused:
                await self._table.change(_entry(key), partial(_without, holds[-unused:]))
            raise

    async def _take(self, key: Key, wanted: list[Hold], limit: int) -> None:
        while True:
            seen = await self._table.get(_entry(key)) or Holds()
            holds = [*[other for other in seen.holds if await self._is_open(other)], *wanted]
            await self._catalog.mirror.catch_up_live()  # after the receipts, for what they admitted
            live = self._catalog.live(key.name)
            held = {h.submission_id or live.get(h.receipt_key, h.receipt_key) for h in holds}
            if (over := len(held.union(live.values())) - limit) > 0:
                raise _no_room(key, limit, len(wanted), over)
            with contextlib.suppress(_OvertakenError):
                await self._table.change(_entry(key), partial(_replaced, seen, holds))
                return

    async def _is_open(self, hold: Hold) -> bool:
        recent = now() - hold.time < _ABANDONED_AFTER
        return recent and await self._receipts.get(hold.receipt_key) is None


def _hold_for(request: Request) -> Hold:
    envelope = Envelope(request.subject, request.model_dump_json().encode(), sequence=0)
    return Hold(receipt_key=envelope.key, submission_id=request.submission_id, time=now())


def _no_room(key: Key, limit: int, wanted: int = 1, over: int = 1) -> PermanentError:
    lack = "has no room for another model. Deactivate or tear down one first."
    if wanted > 1:
        lack = (
            f"a sweep of {wanted} is {over} too many. Try fewer values, or deactivate or tear "
            "down others first."
        )
    return PermanentError(
        "quota_reached", f"{key.name} may have {limit} pending or deployed at once, and {lack}"
    )


def _entry(key: Key) -> str:
    return hashlib.sha256(key.name.encode()).hexdigest()[:32]


def _replaced(seen: Holds, holds: list[Hold], current: Holds | None) -> Holds:
    if (current or Holds()) != seen:
        raise _OvertakenError
    return Holds(changes=seen.changes + 1, holds=tuple(holds))


def _without(holds: list[Hold], current: Holds | None) -> Holds:
    current = current or Holds()
    return _replaced(current, [other for other in current.holds if other not in holds], current)
