"""Gets a service its slot and its memory, from idle services if need be."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

from modelyard.errors import BusyError
from modelyard.schemas.service import ServiceId
from modelyard.services.deployer.capacity import Capacity
from modelyard.services.deployer.sleeping import Sleeper
from modelyard.serving import Delay, NoRoomError, ServiceSpec, Serving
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
    deploy_seconds: float
    _slept_for: dict[tuple[ServiceId, ServiceId], float] = field(default_factory=dict)

    async def apply(self, job: Job, spec: ServiceSpec) -> None:
        """Start the service, or raise a BusyError that says what it waits for."""
        while True:
            try:
                return await self.state.services.in_turn(spec.id, partial(self._apply, spec))
            except BusyError as error:
                if spec.id.is_profiler or error.code not in ("no_memory", "no_capacity"):
                    raise
                named = error.in_the_way if isinstance(error, NoRoomError) else None
                in_the_way = await self._others(spec.id) if named is None else named
                if not await self.sleeper.make_room(in_the_way):
                    after = _GOES_ON if isinstance(error, NoRoomError) else ""
                    after = await self._waits_for(job, in_the_way) or after
                    raise BusyError(error.code, f"{error} {after}".strip()) from error

    async def make_for_a_pod(self, job: Job, service: ServiceId, delay: Delay) -> None:
        """For one that cannot be scheduled. Raises a BusyError if it is to wait without a deadline.

        It may fit on no node at all, so each other service sleeps for it only once in a long while.
        """
        for pair, when in list(self._slept_for.items()):
            if time.monotonic() - when > 2 * self.deploy_seconds:
                del self._slept_for[pair]
        others = [o for o in await self._others(service) if (o, service) not in self._slept_for]
        if slept := await self.sleeper.make_room(others):
            self._slept_for[slept, service] = time.monotonic()
        elif reason := await self._waits_for(job, others):
            raise BusyError("no_memory", f"No node has room for its pod. {reason}")
        elif job.stage == "wake":  # a sleeper stays deployed
            raise BusyError("no_memory", f"{delay.message} {_GOES_ON}")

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
        if (usage := await self.state.services.get(spec.id)) and usage.address:
            alive = [found.id for found in await self.serving.services() if found.alive]
            if spec.id not in alive:  # it may come back elsewhere, after this job has ended
                await self.state.services.mark_down(spec.id)
        await self.serving.apply(replace(spec, wanted_context=0) if usage and usage.short else spec)
