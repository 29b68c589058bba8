"""Wakes work that is due by its record, when no event is left that would start it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import structlog

from modelyard.bus.consumers import consumer_name, positions
from modelyard.bus.mirror import Mirror
from modelyard.schemas.events import ComparisonRequested, Event, StageDue
from modelyard.schemas.record import Record
from modelyard.schemas.stages import STAGES
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.comparisons import Entry, comparison_lease
from modelyard.state.record_mirror import RecordMirror
from modelyard.worker.job import stage_lease

log = structlog.get_logger()

_LEAST_SECONDS = 2.0  # for an event that is on its way


@dataclass
class _Due:
    lease: str
    state: object
    """Changes whenever a worker takes the work up."""
    consumers: list[str]
    event: Event
    still_since: float = field(default_factory=time.monotonic)
    wakes: int = 0


class Waking:
    def __init__(self, state: State, settings: Settings, records: RecordMirror) -> None:
        self._state = state
        self._records = records
        self.comparisons = Mirror(state.link, "comparisons", Entry, self._note_comparison)
        self._redelivery_seconds = 2 * (settings.lease_seconds + settings.max_backoff_seconds)
        self._due: dict[str, dict[str, _Due]] = {}

    def note(self, submission_id: str, record: Record | None) -> None:
        self._replace(submission_id, list(_stages(record)) if record else [])

    def _note_comparison(self, name: str, entry: Entry | None) -> None:
        due = []
        if entry and entry.comparison.status in ("queued", "running"):
            consumer = consumer_name("scorer", ComparisonRequested.subject)
            event = ComparisonRequested(comparison_id=name)
            due.append(
                _Due(comparison_lease(name), hash(entry.model_dump_json()), [consumer], event)
            )
        self._replace(comparison_lease(name), due)

    async def wake(self) -> None:
        moment = time.monotonic()
        every = (due for of_one in self._due.values() for due in of_one.values())
        if not (still := [due for due in every if moment - due.still_since > _LEAST_SECONDS]):
            return
        known = await positions(self._state.events)
        for due in still:
            consumers = [known[name] for name in due.consumers if name in known]
            if not consumers or any(each.undelivered for each in consumers):
                due.still_since = moment  # its event may be waiting for a service or a slot
                continue
            # An event that is out may be this one's, but would then have come again by now.
            if due.wakes or any(each.unanswered for each in consumers):
                patience = self._redelivery_seconds * 4**due.wakes
                if not any(each.is_pulled for each in consumers):
                    # It comes again only once its service is back, which then gets a moment.
                    due.still_since = max(due.still_since, moment - patience + _LEAST_SECONDS)
                if moment - due.still_since < patience:
                    continue
            if not await self._state.leases.is_held(due.lease) and await self._is_current(due):
                log.warning("Woke work that was due with no event.", work=due.lease)
                await self._state.records.publish(due.event)
                due.wakes += 1
            due.still_since = moment

    async def _is_current(self, due: _Due) -> bool:
        await (self._records if due.event.submission_id else self.comparisons).catch_up_changes()
        return self._due.get(due.event.submission_id or due.lease, {}).get(due.lease) is due

    def _replace(self, owner: str, now_due: list[_Due]) -> None:
        before = self._due.pop(owner, {})
        for due in now_due:
            known = before.get(due.lease)
            kept = known if known and known.state == due.state else due
            self._due.setdefault(owner, {})[due.lease] = kept


def _stages(record: Record) -> Iterator[_Due]:
    if record.ledger.outbox:  # whose events are sent first
        return
    name, generation = record.submission_id, record.generation
    for run in record.stages:
        if (kind := STAGES.get(run.name)) and record.is_due(run.name, generation):
            subjects = (*kind.woken_by, StageDue.subject)
            consumers = [consumer_name(kind.service, subject, run.name) for subject in subjects]
            event = StageDue(submission_id=name, generation=generation, stage=run.name)
            yield _Due(stage_lease(name, run.name), (generation, run), consumers, event)
