"""Keeps each developer within their quota of live models, however many replicas they race."""

import contextlib
import hashlib
import uuid
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Literal, Self, TypeVar

from pydantic import BaseModel

from modelyard.bus.layout import open_table
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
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
        limit = self.limit(key)
        if limit is None:
            return await send(request)
        request = request.model_copy(update={"event_id": uuid.uuid4().hex})
        envelope = Envelope(request.subject, request.model_dump_json().encode(), sequence=0)
        hold = Hold(receipt_key=envelope.key, submission_id=request.submission_id, time=now())
        await self._take(key, hold, limit)
        try:
            return await send(request)
        except PermanentError:  # after any other, the request may still be queued
            await self._table.change(_entry(key), partial(_without, hold))
            raise

    async def _take(self, key: Key, hold: Hold, limit: int) -> None:
        while True:
            seen = await self._table.get(_entry(key)) or Holds()
            holds = [*[other for other in seen.holds if await self._is_open(other)], hold]
            await self._catalog.mirror.catch_up_live()  # after the receipts, for what they admitted
            live = self._catalog.live(key.name)
            held = {h.submission_id or live.get(h.receipt_key, h.receipt_key) for h in holds}
            if len(held.union(live.values())) > limit:
                raise _no_room(key, limit)
            with contextlib.suppress(_OvertakenError):
                await self._table.change(_entry(key), partial(_replaced, seen, holds))
                return

    async def _is_open(self, hold: Hold) -> bool:
        recent = now() - hold.time < _ABANDONED_AFTER
        return recent and await self._receipts.get(hold.receipt_key) is None


def _no_room(key: Key, limit: int) -> PermanentError:
    return PermanentError(
        "quota_reached",
        f"{key.name} may have {limit} pending or deployed at once, and has no room for another "
        "model. Deactivate or tear down one first.",
    )


def _entry(key: Key) -> str:
    return hashlib.sha256(key.name.encode()).hexdigest()[:32]


def _replaced(seen: Holds, holds: list[Hold], current: Holds | None) -> Holds:
    if (current or Holds()) != seen:
        raise _OvertakenError
    return Holds(changes=seen.changes + 1, holds=tuple(holds))


def _without(hold: Hold, current: Holds | None) -> Holds:
    current = current or Holds()
    return _replaced(current, [other for other in current.holds if other != hold], current)
