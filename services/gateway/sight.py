"""What a caller may see of their own records, logs and events: no private name of another's."""

from collections.abc import Iterable
from typing import Any

from modelyard.schemas.events import ProfilerReady, ServiceReady
from modelyard.schemas.record import Record
from modelyard.services.gateway.aliases import MADE_ID
from modelyard.services.gateway.calls import Call
from modelyard.state.journal import LogLine

_IDS_KEPT = 1000


class Sight:
    """An owner never changes, so recent answers are kept."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._sees_all = call.key.role == "admin"
        self._known: dict[str, tuple[bool, str]] = {}

    async def takes_in(self, submission_id: object) -> bool:
        if self._sees_all:
            return True
        return isinstance(submission_id, str) and (await self._look_up(submission_id))[0]

    async def of_record(self, record: Record) -> Record:
        seen: dict[str, Any] = {}
        if service := record.service:
            others = await self._among(service.shared_with)
            seen["service"] = service.model_copy(update={"shared_with": others})
        if (rating := record.rating) and rating.pool:
            seen["rating"] = rating.model_copy(update={"pool": await self._of_text(rating.pool)})
        if record.status_reason:
            seen["status_reason"] = await self._of_text(record.status_reason)
        return record.model_copy(update=seen)

    async def of_line(self, line: LogLine) -> LogLine:
        return line.model_copy(update={"entry": await self._of_text(line.entry)})

    async def of_event(self, event: dict[str, Any]) -> dict[str, Any]:
        if self._sees_all:
            return event
        if isinstance(reason := event.get("reason"), str):
            event = event | {"reason": await self._of_text(reason)}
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

    async def _of_text(self, text: str) -> str:
        """A retirement names the model that took the place, and the best one."""
        if self._sees_all:
            return text
        shown = {each: (await self._look_up(each))[1] for each in MADE_ID.findall(text)}
        return MADE_ID.sub(lambda found: shown[found[0]], text)

    async def _among(self, submission_ids: Iterable[str]) -> tuple[str, ...]:
        return tuple([each for each in submission_ids if await self.takes_in(each)])

    async def _look_up(self, submission_id: str) -> tuple[bool, str]:
        """Whether it is the caller's, and what they know it by."""
        if (known := self._known.get(submission_id)) is None:
            if (record := await self._call.gateway.catalog.find(submission_id)) is None:
                return False, submission_id
            if len(self._known) >= _IDS_KEPT:
                self._known.clear()
            known = self._call.owns(record), self._call.sees(record).submission_id
            self._known[submission_id] = known
        return known
