"""The slots that cap how many inference services exist, and the queue for them.

Holders and queue are one entry, so one compare-and-swap decides between any number of deployers.
The cap is not stored: each decision uses the cap of the moment, so it can be changed.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.tables import Table
from modelyard.schemas.service import ServiceId
from modelyard.settings import Settings

_KEY = "all"


@dataclass(frozen=True)
class Cap:
    """Live services never give a slot back by themselves, so some are kept from them.

    None is no limit.
    """

    total: int | None = None
    live: int | None = None
    profilers: int | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        if (total := settings.max_services) is None:
            # A replica that could only wait for its turn would hold memory for nothing.
            return cls(profilers=1 if settings.evaluations_take_turns else None)
        profilers = min(settings.profiler_slots, total - 1)
        return cls(total, total - profilers * ("profile" in settings.evaluations), profilers)

    def has_room(self, held: Collection[ServiceId], claim: ServiceId) -> bool:
        if self.total is not None and len(held) >= self.total:
            return False
        limit = self.profilers if claim.is_profiler else self.live
        return limit is None or sum(c.is_profiler == claim.is_profiler for c in held) < limit


class Allocation(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    held: tuple[ServiceId, ...] = ()
    waiting: tuple[ServiceId, ...] = ()

    def holds(self, claim: ServiceId) -> bool:
        return any(other.place == claim.place for other in self.held)

    def ahead_of(self, claim: ServiceId) -> int:
        """How many of its own kind wait in front of a claim that waits."""
        alike = [other.place for other in self.waiting if other.is_profiler == claim.is_profiler]
        return alike.index(claim.place)

    def with_claim(self, claim: ServiceId) -> "Allocation":
        def renewed(claims: tuple[ServiceId, ...]) -> tuple[ServiceId, ...]:
            return tuple(
                claim if c.place == claim.place and claim.is_later_than(c) else c for c in claims
            )

        if any(other.place == claim.place for other in (*self.held, *self.waiting)):
            return Allocation(held=renewed(self.held), waiting=renewed(self.waiting))
        return Allocation(held=self.held, waiting=(*self.waiting, claim))

    def corrected(self, ended: Collection[ServiceId], running: Iterable[ServiceId]) -> "Allocation":
        held = {claim.place: claim for claim in self.held if claim not in ended}
        waiting = {claim.place: claim for claim in self.waiting if claim not in ended}
        for claim in running:
            held.setdefault(claim.place, waiting.pop(claim.place, claim))
        return Allocation(held=tuple(held.values()), waiting=tuple(waiting.values()))

    def granted(self, cap: Cap) -> "Allocation":
        """With each free slot given away: to profiling replicas first, and in order of arrival."""
        held = list(self.held)
        waiting: list[ServiceId] = []
        for claim in sorted(self.waiting, key=lambda claim: not claim.is_profiler):
            (held if cap.has_room(held, claim) else waiting).append(claim)
        return Allocation(held=tuple(held), waiting=tuple(waiting))


class Slots:
    def __init__(self, table: Table[Allocation], cap: Cap) -> None:
        self.cap = cap
        self._table = table

    @classmethod
    async def open(cls, link: Link, settings: Settings) -> Self:
        table = await open_table(link, "slots", Allocation, edited=("held", "waiting"))
        return cls(table, Cap.of(settings))

    async def allocation(self) -> Allocation:
        return await self._table.get(_KEY) or Allocation()

    async def ask(self, claim: ServiceId) -> Allocation:
        """Take a slot, or a place in the queue. Asking again changes neither."""
        return await self._table.change(
            _KEY, lambda now: (now or Allocation()).with_claim(claim).granted(self.cap)
        )

    async def correct(
        self, ended: Collection[ServiceId], running: Collection[ServiceId]
    ) -> Allocation:
        """Drop the claims that have ended for good, and count services that run without one."""
        return await self._table.change(
            _KEY, lambda now: (now or Allocation()).corrected(ended, running).granted(self.cap)
        )
