"""Finds the server that answers for a submission, wakes it, and keeps it awake while in use."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from modelyard.errors import BusyError, ModelyardError, TemporaryError
from modelyard.inference.completions import Target
from modelyard.schemas.events import ServiceWanted
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.state import State
from modelyard.state.services import MARK_SECONDS
from modelyard.system.tasks import stop

STILL_ASLEEP = "still_asleep"

_BUS_SECONDS = 2  # after that a request goes to the last known address, so chats outlast the bus
_LOOK_SECONDS = 0.1
_KEPT_SECONDS = 3600


@dataclass
class _Mark:
    address: str | None
    asked: float
    task: asyncio.Task[None] | None = None


class Routing:
    def __init__(self, state: State, wake_seconds: float) -> None:
        self._state = state
        self._wake_seconds = wake_seconds
        self._marks: dict[ServiceId, _Mark] = {}

    @asynccontextmanager
    async def hold(self, record: Record) -> AsyncIterator[Target]:
        """For the length of one request."""
        if record.ledger.address is None:
            yield Target(record.endpoint or "", record.submission_id)
            return
        if (address := await self._mark(record, MARK_SECONDS)) is None:
            record, address = await self._woken(record)
        marking = asyncio.create_task(self._keep_marking(record))
        try:
            yield Target(address, record.served_as(ServiceId.of(record)))
        finally:
            marking.cancel()

    async def aclose(self) -> None:
        await stop(mark.task for mark in self._marks.values() if mark.task)

    async def _woken(self, record: Record) -> tuple[Record, str]:
        name, generation = record.submission_id, record.generation
        with suppress(TimeoutError):
            async with asyncio.timeout(self._wake_seconds):
                while True:
                    record = await self._state.records.get(name) or record  # it may have moved
                    if record.generation != generation or not record.wants_service:
                        raise TemporaryError("no_service", record.why_not_serving)
                    if address := await self._mark(record, _LOOK_SECONDS):
                        return record, address
                    if record.starting_stage is None:
                        await self._state.records.commit(name, ServiceWanted(generation=generation))
                    await asyncio.sleep(_LOOK_SECONDS)
        run = record.run_of(record.starting_stage or "wake")
        why = "It waits for room." if run and run.code else "It is still loading."
        raise BusyError(
            STILL_ASLEEP,
            f"{name} was asleep, and is not awake after {self._wake_seconds:g} s. {why} Try again.",
        )

    async def _keep_marking(self, record: Record) -> NoReturn:
        while True:
            await asyncio.sleep(MARK_SECONDS / 2)
            await self._mark(record, MARK_SECONDS)

    async def _mark(self, record: Record, stale: float) -> str | None:
        """Note the use, unless that was just done. Returns the address, if it is awake."""
        service, moment = ServiceId.of(record), time.monotonic()
        if (mark := self._marks.get(service)) is None:
            kept = moment - _KEPT_SECONDS
            self._marks = {s: m for s, m in self._marks.items() if m.task or m.asked > kept}
            address = None if record.is_asleep else record.ledger.address
            mark = self._marks[service] = _Mark(address, moment - stale - 1)
        if mark.task is None and moment - mark.asked > stale:
            mark.asked, mark.task = moment, asyncio.create_task(self._ask(service, mark))
        if mark.task and (left := mark.asked + _BUS_SECONDS - moment) > 0:
            await asyncio.wait([mark.task], timeout=left)
        return mark.address

    async def _ask(self, service: ServiceId, mark: _Mark) -> None:
        try:
            with suppress(ModelyardError):
                usage = await self._state.services.mark_used(service)
                mark.address = usage.address if usage else None
        finally:
            mark.task = None
