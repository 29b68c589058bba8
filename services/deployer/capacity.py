"""Holds the deployer to the operator's cap on inference services."""

from collections.abc import Iterable
from dataclasses import dataclass

from modelyard.errors import BusyError
from modelyard.schemas.events import ProfilerReady, ServiceReady
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import STAGES
from modelyard.schemas.wanted import wanted_services
from modelyard.serving import NoRoomError, Serving
from modelyard.state import State
from modelyard.state.slots import Allocation, Slots
from modelyard.worker import metrics
from modelyard.worker.job import stage_lease


@dataclass(frozen=True)
class Capacity:
    """Nobody has to give a slot back, so no crash can leak one.

    A slot is free once its record no longer wants the service, no deployer is still at it, and
    the service is seen to be gone. That is checked in this order, as none of the three reverts.
    """

    slots: Slots
    state: State
    serving: Serving

    async def take(self, service: ServiceId) -> None:
        """Return with a slot held, or raise BusyError and keep a place in the queue."""
        cap = self.slots.cap
        allocation = await self.slots.ask(service)
        if not allocation.holds(service) and (unwanted := await self._unwanted(allocation.held)):
            await self._free(unwanted)
            allocation = await self.slots.ask(service)
        if not allocation.holds(service):
            if service.is_profiler and not any(held.is_profiler for held in allocation.held):
                raise NoRoomError(f"Live models hold every slot (max_services is {cap.total}).")
            ahead = allocation.ahead_of(service)
            kind = "a profiling replica" if service.is_profiler else "a live model"
            why = "profiles take turns" if cap.total is None else f"max_services is {cap.total}"
            raise BusyError(
                "no_capacity",
                f"Every slot for {kind} is taken ({why}). It is number {ahead + 1} in the queue, "
                "and goes on by itself.",
            )

    async def review(self) -> None:
        """Bring the slots in line with the records and with what runs."""
        allocation = await self.slots.allocation()
        allocation = await self._free(await self._unwanted((*allocation.held, *allocation.waiting)))
        metrics.SLOTS.labels("held").set(len(allocation.held))
        metrics.SLOTS.labels("waiting").set(len(allocation.waiting))
        if self.slots.cap.total is not None:
            metrics.SLOTS.labels("cap").set(self.slots.cap.total)

    async def _free(self, unwanted: list[ServiceId]) -> Allocation:
        running = [found.id for found in await self.serving.services() if not found.asleep]
        places = {service.place for service in running}
        return await self.slots.correct({s for s in unwanted if s.place not in places}, running)

    async def _unwanted(self, services: Iterable[ServiceId]) -> list[ServiceId]:
        return [service for service in services if not await self._is_wanted(service)]

    async def _is_wanted(self, service: ServiceId) -> bool:
        users = await self.state.services.of(service)
        if any(wanted.place == service.place for wanted in wanted_services(users)):
            return True
        ready = ProfilerReady if service.is_profiler else ServiceReady
        builders = [name for name, kind in STAGES.items() if kind.ends_with == ready.subject]
        leases = [stage_lease(user.submission_id, stage) for user in users for stage in builders]
        return any([await self.state.leases.is_held(lease) for lease in leases])
