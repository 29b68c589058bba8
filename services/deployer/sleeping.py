"""Puts idle inference services to sleep: to make room, and after the operator's idle time."""

import asyncio
import time
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import partial

from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.serving import Serving
from modelyard.state import State
from modelyard.state.journal import LogLine
from modelyard.state.services import QUIET_SECONDS, ServiceUsage
from modelyard.state.slots import Slots
from modelyard.worker import metrics

_LOOK_SECONDS = 0.25


class Sleeper:
    """Idleness is how long a mark has stood by this process's own clock, so no other's counts."""

    def __init__(
        self, state: State, serving: Serving, slots: Slots, sleep_after: float | None
    ) -> None:
        self._state = state
        self._serving = serving
        self._slots = slots
        self._sleep_after = sleep_after
        self._marks: dict[ServiceId, tuple[datetime | None, float]] = {}

    async def review(self) -> None:
        """Put to sleep what has been idle too long, and finish any sleep that was cut short."""
        listed = await self._serving.services()
        holding = {found.id for found in listed if not found.asleep}
        metrics.SERVICES.labels("awake").set(len(holding))
        metrics.SERVICES.labels("asleep").set(len(listed) - len(holding))
        holding.update((await self._slots.allocation()).held)
        self._marks = {service: mark for service, mark in self._marks.items() if service in holding}
        for usage in await self._able_to_sleep(holding):
            idle, limit = self._idle_seconds(usage), self._sleep_after
            if usage.asleep:
                await self.put_to_sleep(usage, None)
            elif limit is not None and idle >= limit:
                await self.put_to_sleep(usage, f"after {limit:g} s with no request")

    async def make_room(self, in_the_way: Collection[ServiceId]) -> ServiceId | None:
        """Put the one to sleep that has been idle longest. None as soon as all are seen in use."""
        usages = [usage for usage in await self._able_to_sleep(in_the_way) if usage.used]
        for usage in usages:
            self._idle_seconds(usage)  # so that all are watched from now on
        for usage in sorted(usages, key=lambda usage: str(usage.used)):
            if _is_being_deployed(await self._state.services.wanting(usage.id)):
                continue
            quiet = await self._once_quiet(usage)
            if quiet and await self.put_to_sleep(quiet, None if quiet.asleep else "to make room"):
                return usage.id
        return None

    async def put_to_sleep(self, seen: ServiceUsage, why: str | None) -> bool:
        """Unless it is in use. `why` is for its users' logs."""
        if not seen.asleep and self._idle_seconds(seen) < QUIET_SECONDS:
            return False
        return await self._state.services.in_turn(seen.id, partial(self._sleep, seen, why))

    async def _sleep(self, seen: ServiceUsage, why: str | None) -> bool:
        users = await self._state.services.wanting(seen.id)
        if _is_being_deployed(users) or not await self._state.services.mark_asleep(seen):
            return False
        await self._serving.sleep(seen.id)
        await self._slots.correct({seen.id}, ())
        line = LogLine(level="INFO", entry=f"The inference service went to sleep {why}.")
        for user in users if why else ():
            once = f"{user.submission_id}.{seen.id.name()}.{seen.id.generation}.{seen.sleeps}"
            await self._state.journal.write(user.submission_id, line, once=once)
        return True

    async def _able_to_sleep(self, services: Collection[ServiceId]) -> list[ServiceUsage]:
        """Only where requests come by the gateway are they counted, and can they wake it."""
        usages = [await self._state.services.get(service) for service in services]
        return [usage for usage in usages if usage and usage.server]

    async def _once_quiet(self, seen: ServiceUsage) -> ServiceUsage | None:
        """Its entry, once it is idle or another has put it to sleep. None if it is used first.

        The time is fixed at the start, since `review` drops the mark of one that holds nothing.
        """
        idle_at = QUIET_SECONDS - self._idle_seconds(seen) + time.monotonic()
        while not seen.asleep and time.monotonic() < idle_at:
            await asyncio.sleep(_LOOK_SECONDS)
            usage = await self._state.services.get(seen.id)
            if usage is None or usage.used != seen.used:
                return None
            seen = usage
        return seen

    def _idle_seconds(self, usage: ServiceUsage) -> float:
        mark = self._marks.get(usage.id)
        if mark is None or mark[0] != usage.used:
            mark = self._marks[usage.id] = usage.used, time.monotonic()
        return time.monotonic() - mark[1]


def _is_being_deployed(users: Sequence[Record]) -> bool:
    return any(user.starting_stage or user.is_due("check", user.generation) for user in users)
