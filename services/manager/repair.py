"""Repairs what no event will: unsent events, lost services, and submissions left lying."""

import contextlib
from dataclasses import dataclass
from datetime import datetime, timedelta

from modelyard.errors import BusyError
from modelyard.schemas.events import ServiceLost, SubmissionTeardown
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.schemas.wanted import Wanted, wanted_services
from modelyard.serving import Serving
from modelyard.state import State
from modelyard.system.clock import Grace


@dataclass(frozen=True, slots=True)
class _Idle:
    generation: int
    status: str
    since: datetime


class Repair:
    """Remembers only what a repair needs, of those records that may need one."""

    def __init__(self, state: State, serving: Serving, grace_seconds: float) -> None:
        self._state = state
        self._records = state.records
        self._services = state.services
        self._serving = serving
        self._grace = Grace(timedelta(seconds=grace_seconds))
        self._unsent: set[str] = set()
        self._wanted: dict[str, tuple[int, Wanted]] = {}
        self._idle: dict[str, _Idle] = {}

    def note(self, key: str, record: Record | None) -> None:
        self._unsent.discard(key)
        self._wanted.pop(key, None)
        self._idle.pop(key, None)
        if record is None:
            return
        if record.ledger.outbox:
            self._unsent.add(key)
        awake = {
            s: u
            for s, u in wanted_services([record]).items()
            if s.is_profiler or not record.is_asleep
        }
        if awake:
            self._wanted[key] = record.generation, awake
        if record.status in ("failed", "inactive") and not record.is_being_torn_down:
            self._idle[key] = _Idle(record.generation, record.status, record.status_time)

    async def send_unsent_events(self) -> None:
        for submission_id in list(self._unsent):
            if record := await self._records.get(submission_id):
                await self._records.send_outbox(record)

    async def restore_lost_services(self) -> None:
        # Taken before the listing, so that a service started meanwhile is not missed in it.
        expected = [
            (service, user, generation, endpoint)
            for user, (generation, wanted) in self._wanted.items()
            for service, endpoints in wanted.items()
            if (endpoint := endpoints[user])
        ]
        dead = await self._not_alive({service for service, *_ in expected})
        # One that slept at any time between the two looks at its entry is not lost.
        sleeps = {service: await self._sleeps_if_awake(service) for service in dead}
        dead = await self._not_alive({service for service in dead if sleeps[service] is not None})
        dead = {each for each in dead if await self._sleeps_if_awake(each) == sleeps[each]}
        for service, user, generation, at in expected:
            if service in dead:
                lost = ServiceLost(generation=generation, endpoint=at, profiler=service.is_profiler)
                await self._records.commit(user, lost)

    async def _not_alive(self, services: set[ServiceId]) -> set[ServiceId]:
        listed = await self._serving.services() if services else []
        return services - {found.id for found in listed if found.alive}

    async def _sleeps_if_awake(self, service: ServiceId) -> int | None:
        usage = await self._services.get(service)
        return 0 if usage is None else None if usage.asleep else usage.sleeps

    async def tear_down_the_idle(self) -> None:
        all_idle = dict(self._idle)
        for submission_id in self._grace.over({name: it.since for name, it in all_idle.items()}):
            idle = all_idle[submission_id]
            await self._records.publish(
                SubmissionTeardown(
                    event_id=f"{submission_id}.{idle.generation}.idle",
                    submission_id=submission_id,
                    generation=idle.generation,  # so that a redeploy meanwhile wins
                    reason=f"Torn down after being {idle.status} for {self._grace.length}.",
                )
            )

    async def keep_tokens_on_disk(self) -> None:
        if await (tokens := self._state.source_tokens).is_in_memory():
            with contextlib.suppress(BusyError):
                await self._state.leases.holding("tokens", tokens.move_to_disk, busy="")
