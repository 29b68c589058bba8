"""Repairs what no event will: unsent events, lost services, and submissions left lying."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from modelyard.bus.records import Records
from modelyard.schemas.events import ServiceLost, SubmissionTeardown
from modelyard.schemas.record import Record
from modelyard.schemas.stages import now
from modelyard.serving import ServiceId, Serving


@dataclass(frozen=True, slots=True)
class _Idle:
    generation: int
    status: str
    since: datetime


class Repair:
    """Remembers only what a repair needs, of those records that may need one."""

    def __init__(self, records: Records, serving: Serving, grace_seconds: float) -> None:
        self._records = records
        self._serving = serving
        self._grace = timedelta(seconds=grace_seconds)
        self._unsent: set[str] = set()
        self._serving_at: dict[str, dict[ServiceId, str]] = {}
        self._idle: dict[str, _Idle] = {}

    def note(self, record: Record) -> None:
        key = record.submission_id
        self._unsent.discard(key)
        self._serving_at.pop(key, None)
        self._idle.pop(key, None)
        if record.ledger.outbox:
            self._unsent.add(key)
        if record.wants_service and record.endpoint is not None:
            self._serving_at[key] = {ServiceId.of(record): record.endpoint}
        if record.wants_profiler and record.profiler_endpoint and not record.profiles_live:
            profiler = ServiceId.of(record, profiler=True)
            self._serving_at.setdefault(key, {})[profiler] = record.profiler_endpoint
        if record.status in ("failed", "inactive") and not record.is_being_torn_down:
            self._idle[key] = _Idle(record.generation, record.status, record.status_time)

    async def send_unsent_events(self) -> None:
        for submission_id in list(self._unsent):
            if record := await self._records.get(submission_id):
                await self._records.send_outbox(record)

    async def restore_lost_services(self) -> None:
        # Taken before the listing, so that a service started meanwhile is not missed in it.
        expected = [pair for services in self._serving_at.values() for pair in services.items()]
        if not expected:
            return
        alive = {found.id for found in await self._serving.services() if found.alive}
        for service, endpoint in expected:
            if service not in alive:
                lost = ServiceLost(
                    generation=service.generation, endpoint=endpoint, profiler=service.is_profiler
                )
                await self._records.commit(service.submission_id, lost)

    async def tear_down_the_idle(self) -> None:
        for submission_id, idle in list(self._idle.items()):
            if now() - idle.since >= self._grace:
                await self._records.publish(
                    SubmissionTeardown(
                        event_id=f"{submission_id}.{idle.generation}.idle",
                        submission_id=submission_id,
                        generation=idle.generation,  # so that a redeploy meanwhile wins
                        reason=f"Torn down after being {idle.status} for {self._grace}.",
                    )
                )
