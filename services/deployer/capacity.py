"""Holds the deployer to the operator's cap on inference services."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from modelyard.bus import Bus
from modelyard.bus.leases import stage_lease
from modelyard.bus.slots import Allocation, Claim, Slots
from modelyard.errors import BusyError
from modelyard.schemas.stages import Stage
from modelyard.serving import NoRoomError, ServiceId, Serving
from modelyard.worker import metrics


@dataclass(frozen=True)
class Capacity:
    """Nobody has to give a slot back, so no crash can leak one.

    A slot is free once its record no longer wants the service, no deployer is still at it, and
    the service is seen to be gone. That is checked in this order, as none of the three reverts.
    """

    slots: Slots
    bus: Bus
    serving: Serving

    async def take(self, service: ServiceId) -> None:
        """Return with a slot held, or raise BusyError and keep a place in the queue."""
        cap, claim = self.slots.cap, Claim(**asdict(service))
        allocation = await self.slots.ask(claim)
        if not allocation.holds(claim) and (unwanted := await self._unwanted(allocation.held)):
            await self._free(unwanted)
            allocation = await self.slots.ask(claim)
        if not allocation.holds(claim):
            if service.is_profiler and not any(held.is_profiler for held in allocation.held):
                raise NoRoomError(f"Live models hold every slot (max_services is {cap.total}).")
            ahead = allocation.ahead_of(claim)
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

    async def _free(self, unwanted: list[Claim]) -> Allocation:
        running = [Claim(**asdict(found.id)) for found in await self.serving.services()]
        names = {claim.name for claim in running}
        ended = {claim for claim in unwanted if claim.name not in names}
        return await self.slots.correct(ended, running)

    async def _unwanted(self, claims: Iterable[Claim]) -> list[Claim]:
        return [claim for claim in claims if not await self._is_wanted(claim)]

    async def _is_wanted(self, claim: Claim) -> bool:
        record = await self.bus.records.get(claim.submission_id)
        if record is None:
            return False
        if record.wants_profiler if claim.is_profiler else record.wants_service:
            return True
        builders: list[Stage] = ["deploy_profiler"] if claim.is_profiler else ["deploy", "restore"]
        for stage in builders:
            if await self.bus.leases.is_held(stage_lease(claim.submission_id, stage)):
                return True
        return False
