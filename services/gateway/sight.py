"""What a caller may see of records and events: their own, and no trace of another's."""

from collections.abc import Iterable
from typing import Any

from modelyard.schemas.events import ProfilerReady, ServiceReady
from modelyard.schemas.record import Record
from modelyard.services.gateway.calls import Call

_OWNERS_KEPT = 1000


class Sight:
    """An owner never changes, so recent answers are kept."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._sees_all = call.key.role == "admin"
        self._known: dict[str, bool] = {}

    async def takes_in(self, submission_id: object) -> bool:
        if self._sees_all:
            return True
        if not isinstance(submission_id, str):
            return False
        if submission_id not in self._known:
            if (record := await self._call.gateway.catalog.find(submission_id)) is None:
                return False
            if len(self._known) >= _OWNERS_KEPT:
                self._known.clear()
            self._known[submission_id] = self._call.owns(record)
        return self._known[submission_id]

    async def of_record(self, record: Record) -> Record:
        if record.service is None:
            return record
        seen = {"shared_with": await self._among(record.service.shared_with)}
        return record.model_copy(update={"service": record.service.model_copy(update=seen)})

    async def of_event(self, event: dict[str, Any]) -> dict[str, Any]:
        if self._sees_all:
            return event
        if event["subject"] == ServiceReady.subject:
            event = event | {"address": None}  # there, others' adapters answer without a key
            if isinstance(service := event.get("service"), dict):
                others = service.get("shared_with")
                seen = await self._among(others if isinstance(others, list) else ())
                event["service"] = service | {"shared_with": seen}
        elif event["subject"] == ProfilerReady.subject:
            other = event.get("profile_of")
            event = event | {"profile_of": other if await self.takes_in(other) else None}
        return event

    async def _among(self, submission_ids: Iterable[str]) -> tuple[str, ...]:
        return tuple([each for each in submission_ids if await self.takes_in(each)])
