"""Gets a service its slot and its memory, from idle services if need be."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from modelyard.errors import BusyError
from modelyard.schemas.service import ServiceId
from modelyard.services.deployer.capacity import Capacity
from modelyard.services.deployer.sleeping import Sleeper
from modelyard.serving import NoRoomError, ServiceSpec, Serving
from modelyard.state import State
from modelyard.worker import Job

_MOST_NAMED = 5
_GOES_ON = "It goes on by itself once there is room."


@dataclass(frozen=True)
class Room:
    state: State
    serving: Serving
    capacity: Capacity
    sleeper: Sleeper
    wake_seconds: float

    async def apply(self, job: Job, spec: ServiceSpec) -> None:
        """Start the service, or raise a BusyError that says what it waits for."""
        # A request is held for a wake. So once the record says why it waits, it does not back off.
        run = job.record.run_of(job.stage)
        eager = job.stage == "wake" and run is not None and run.code is not None
        until = time.monotonic() + (self.wake_seconds if eager else 0)
        while True:
            try:
                return await self.state.services.in_turn(spec.id, partial(self._apply, spec))
            except BusyError as error:
                if spec.id.is_profiler or error.code not in ("no_memory", "no_capacity"):
                    raise
                named = error.in_the_way if isinstance(error, NoRoomError) else None
                in_the_way = await self._others(spec.id) if named is None else named
                if await self.sleeper.make_room(in_the_way):
                    continue
                if time.monotonic() >= until:
                    after = _GOES_ON if isinstance(error, NoRoomError) else ""
                    after = await self._waits_for(job, in_the_way) or after
                    raise BusyError(error.code, f"{error} {after}".strip()) from error
            await asyncio.sleep(0.5)

    async def make_for_a_pod(self, job: Job, service: ServiceId, said: set[str]) -> bool:
        """For one that was started, and cannot be scheduled. Returns whether waiting may help."""
        if service.is_profiler:
            return False
        others = await self._others(service)
        if await self.sleeper.make_room(others):
            return True
        if (reason := await self._waits_for(job, others)) and reason not in said:
            said.add(reason)
            await job.say(reason, "WARNING")
        return bool(reason)

    async def _others(self, service: ServiceId) -> list[ServiceId]:
        """The live services that hold memory."""
        awake = (found.id for found in await self.serving.services() if not found.asleep)
        return [other for other in awake if not other.is_profiler and other.key != service.key]

    async def _waits_for(self, job: Job, in_the_way: Collection[ServiceId]) -> str:
        """Nothing, if none of them can sleep. It names only what the developer may see."""
        users = [user for each in in_the_way for user in await self.state.services.wanting(each)]
        if not any(user.ledger.address for user in users):
            return ""
        own = (user for user in users if user.developer_uid == job.record.developer_uid)
        names = sorted({user.submission_id for user in own})[:_MOST_NAMED]
        among = f", among them {', '.join(names)}" if names else ""
        return f"The models in its way are in use{among}. One will sleep when it is idle."

    async def _apply(self, spec: ServiceSpec) -> None:
        await self.capacity.take(spec.id)
        await self.serving.apply(spec)
