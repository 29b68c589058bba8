"""Counts the time for which services hold devices, and shares it out among their users."""

import time
from collections import defaultdict
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.schemas.record import Record
from modelyard.schemas.stages import Charged, now
from modelyard.serving import Serving
from modelyard.state import State
from modelyard.worker import metrics

_KEY = "latest"
_LATE_SECONDS = 30
_WRITTEN_AT = 0.1
"""A record is written when its cost has grown by this share, and else only now and then."""
_SECONDS_BETWEEN_WRITES = 300


class MeterReading(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    time: datetime


class Meter:
    """Each stretch of time is claimed by compare-and-swap, so only one replica charges it."""

    def __init__(
        self, table: Table[MeterReading], state: State, serving: Serving, period: float
    ) -> None:
        self._table = table
        self._state = state
        self._serving = serving
        self._period = period
        self._owed: defaultdict[str, float] = defaultdict(float)
        self._charged: dict[str, float] = {}
        self._written = time.monotonic()
        self._own_reading: tuple[MeterReading | None, float] = None, 0

    async def tick(self) -> None:
        seconds = await self._claim()
        running: set[str] = set()
        for found in await self._serving.services():
            if found.alive:
                usage = await self._state.services.get(found.id)
                users = usage.users if usage else [found.id.key]
                running.update(users)
                for user in users:
                    self._owed[user] += seconds * found.devices / len(users)
        if everyone := time.monotonic() - self._written >= _SECONDS_BETWEEN_WRITES:
            self._written = time.monotonic()
        for user, owed in list(self._owed.items()):
            if everyone or user not in running or owed >= _WRITTEN_AT * self._charged.get(user, 0):
                await self._charge(user)
        for user in self._charged.keys() - running:
            del self._charged[user]
            metrics.SUBMISSION_DEVICE_SECONDS.remove(user)

    async def settle(self) -> None:
        for user in list(self._owed):
            await self._charge(user)

    async def _claim(self) -> float:
        """After a long gap nothing is known to have run, so nothing is charged."""
        seconds = moment = 0.0
        own, then = self._own_reading

        def read(last: MeterReading | None) -> MeterReading:
            nonlocal seconds, moment
            reading, moment = MeterReading(time=now()), time.monotonic()
            seconds = (reading.time - last.time).total_seconds() if last else 0
            if last and last == own:  # only another replica's reading needs the wall clock
                seconds = moment - then
            return reading

        self._own_reading = await self._table.change(_KEY, read), moment
        return seconds if 0 < seconds <= self._period + _LATE_SECONDS else 0

    async def _charge(self, user: str) -> None:
        if not (owed := self._owed.pop(user)) or await self._state.records.get(user) is None:
            return
        record = await self._state.records.commit(user, Charged(device_seconds=owed))
        if isinstance(record, Record):
            self._charged[user] = record.device_seconds
            metrics.DEVICE_SECONDS.labels(record.developer_uid or "").inc(owed)
            metrics.SUBMISSION_DEVICE_SECONDS.labels(user).set(record.device_seconds)
