"""Takes in events from outside: each is admitted, applied or rejected, and only once."""

import asyncio
import contextlib
import hashlib
import json
import uuid
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.schemas.events import (
    EVENTS,
    MAX_EVENT_VALUES,
    Request,
    StageRetry,
    SubmissionCreated,
    SubmissionRejected,
)
from modelyard.schemas.extent import check_extent
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.lifecycle import Refusal, admitted
from modelyard.schemas.record import Record
from modelyard.schemas.stages import RequestRefused, now
from modelyard.settings import Settings
from modelyard.state.journal import Journal, LogLine
from modelyard.state.records import HEAD_START_SECONDS, Records
from modelyard.state.reuse import Place, Reuse
from modelyard.state.uploads import Uploads


class Receipt(BaseModel, frozen=True):
    """What became of an outside event."""

    format_version: Literal[1] = 1
    submission_id: str | None = None
    refusal: str | None = None
    announcer: str | None = None
    """Marks the service that is to publish the refusal, until that is done."""


class VersionHint(BaseModel, frozen=True):
    """Where the search for a stem's next free id starts. Every earlier id has its receipt."""

    format_version: Literal[1] = 1
    version: int = 1


@dataclass(frozen=True)
class Envelope:
    """An event as it lies in the stream, whether or not it can be read."""

    subject: str
    body: bytes
    sequence: int
    own_key: str | None = None
    """Set once the key of an event with no `event_id` has been looked up."""

    def text(self, field: str) -> str | None:
        value = self.fields.get(field)
        return (
            value if isinstance(value, str) and value.isprintable() and len(value) <= 200 else None
        )

    @property
    def key(self) -> str:
        """The same for every delivery, and for every copy of an event that has an `event_id`."""
        if not self.text("event_id"):
            return self.own_key or f"sequence-{self.sequence}"
        content = json.dumps([self.subject, self.fields], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    @property
    def is_of_a_later_release(self) -> bool:
        version = self.fields.get("schema_version")
        return isinstance(version, int) and version > 1

    @cached_property
    def fields(self) -> dict[str, Any]:
        try:
            text = self.body.decode(json.detect_encoding(self.body))
            check_extent(text, MAX_EVENT_VALUES)
            fields = json.loads(text)
        except ValueError:
            return {}
        return fields if isinstance(fields, dict) else {}


@dataclass(frozen=True)
class Intake:
    """Safe for any number of services to use on the same event, and to be killed at any point."""

    records: Records
    journal: Journal
    receipts: Table[Receipt]
    versions: Table[VersionHint]
    uploads: Uploads
    reuse: Reuse
    settings: Settings

    async def accept(self, envelope: Envelope, request: Request, *, final: bool) -> Receipt | None:
        """Settle the request. Unless `final`, one that does not apply yet gives None."""
        envelope = await self._keyed(envelope, request)
        if receipt := await self.receipts.get(envelope.key):
            return await self.reject(envelope, receipt.refusal) if receipt.refusal else receipt
        # Its own `time` is the publisher's word, and would decide when a grace period ends.
        request = request.model_copy(update={"sequence": envelope.sequence, "time": now()})
        if isinstance(request, SubmissionCreated):
            return await self._admit(envelope, request)
        if isinstance(request, StageRetry) and request.stage not in self.settings.evaluations:
            cure = "The operator chooses with the setting `evaluations`."
            return await self.reject(envelope, f"This installation runs no {request.stage}. {cure}")
        submission_id = request.submission_id or ""
        place = await self.reuse.place(envelope.sequence, await self.records.get(submission_id))
        result = await self.records.commit(submission_id, request, place.advance)
        if isinstance(result, Refusal):
            if not final:
                return None
            if await self._settle_as_refused(submission_id, place):
                return await self.reject(envelope, result.reason)
        return await self.receipts.create(envelope.key, Receipt(submission_id=submission_id))

    async def reject(self, envelope: Envelope, reason: str) -> Receipt:
        """Say, once, why the event was refused."""
        envelope = await self._keyed(envelope)
        mine = Receipt(refusal=reason, announcer=uuid.uuid4().hex)
        receipt = await self.receipts.create(envelope.key, mine)
        if receipt.announcer is not None and receipt != mine:
            await asyncio.sleep(HEAD_START_SECONDS)
            receipt = await self.receipts.get(envelope.key) or receipt
        if receipt.announcer is None:
            return receipt
        named = envelope.text("submission_id")
        rejected = SubmissionRejected(
            event_id=f"rejected.{envelope.key}",
            submission_id=named if named and is_submission_id(named) else None,
            reason=receipt.refusal,
            rejected_subject=envelope.subject,
            rejected_sequence=envelope.sequence,
            rejected_event_id=envelope.text("event_id"),
        )
        await self.records.publish(rejected)
        return await self.receipts.change(envelope.key, lambda _: Receipt(refusal=receipt.refusal))

    async def shown(self, envelope: Envelope) -> dict[str, Any]:
        """The event's fields and subject, with the id that a new submission was given."""
        kind = next((kind for kind in EVENTS if kind.subject == envelope.subject), None)
        # A key that modelyard does not know may hold a secret, sent by mistake.
        fields = {k: v for k, v in envelope.fields.items() if not kind or k in kind.model_fields}
        if kind is SubmissionCreated and not fields.get("submission_id"):
            with contextlib.suppress(TimeoutError):
                fields["submission_id"] = (await self.receipt(envelope, seconds=1)).submission_id
        return {"subject": envelope.subject, **fields}

    async def receipt(self, envelope: Envelope, *, seconds: float) -> Receipt:
        """Wait for what becomes of the event. Raises TimeoutError if no service takes it up."""
        async with asyncio.timeout(seconds):
            while not (receipt := await self._receipt_so_far(envelope)):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return receipt

    async def latest_of(self, stem: str, most: int) -> list[Record]:
        """The records that were last given an id with this stem."""
        hinted = (await self.versions.get(stem) or VersionHint()).version
        found = await self.records.each(
            f"{stem}_v{n}" for n in range(max(1, hinted - most), hinted)
        )
        records = [record for record in found.values() if record]
        while record := await self.records.get(f"{stem}_v{hinted}"):  # the hint may lag
            records.append(record)
            hinted += 1
        return records

    async def _receipt_so_far(self, envelope: Envelope) -> Receipt | None:
        if envelope.text("event_id"):
            return await self.receipts.get(envelope.key)
        return await self.receipts.get(await self.reuse.key_so_far(envelope.key, envelope.sequence))

    async def _keyed(self, envelope: Envelope, request: Request | None = None) -> Envelope:
        if envelope.own_key or envelope.text("event_id"):
            return envelope
        met: list[Record] = []
        # A record can outlast both its event and its receipt.
        if isinstance(request, SubmissionCreated) and not await self.receipts.get(envelope.key):
            named = await self.records.get(request.submission_id or "")
            met = [named] if named else await self.latest_of(request.id_stem, 1)
            met = [record for record in met if record.submission != request.submission]
        is_taken = any(record.ledger.admission_key == envelope.key for record in met)
        key = await self.reuse.key(envelope.key, envelope.sequence, is_taken=is_taken)
        return replace(envelope, own_key=key)

    async def _settle_as_refused(self, submission_id: str, place: Place) -> bool:
        """False if, meanwhile, another service has applied the request."""
        record = await self.records.get(submission_id)
        if record is None:
            return True
        refused = RequestRefused(generation=record.generation, sequence=place.sequence)
        if isinstance(await self.records.commit(submission_id, refused, place.advance), Record):
            return True
        record = await self.records.get(submission_id)
        return record is None or not record.ledger.has_applied(place.sequence)

    async def _admit(self, envelope: Envelope, event: SubmissionCreated) -> Receipt:
        if event.submission_id is None:
            return await self._admit_under_next_id(envelope.key, event)
        record = await self._create(event.submission_id, envelope.key, event)
        # With no `event_id` to tell them apart, the same fields again are a copy while they apply.
        is_copy = event.event_id is None and record.submission == event.submission
        is_copy &= record.status in ("pending", "deployed")
        if record.ledger.admission_key != envelope.key and not is_copy:
            return await self.reject(
                envelope,
                f"The id {event.submission_id} belongs to another submission, which is "
                f"{record.status}. Pick another id or leave it out, or else redeploy that one.",
            )
        return await self.receipts.create(envelope.key, Receipt(submission_id=record.submission_id))

    async def _admit_under_next_id(self, key: str, event: SubmissionCreated) -> Receipt:
        stem = event.id_stem
        hint = await self.versions.get(stem) or VersionHint()
        # Read after the hint: if that is already past this event's id, the receipt exists.
        if receipt := await self.receipts.get(key):
            return receipt
        version = hint.version
        while True:
            record = await self._create(f"{stem}_v{version}", key, event)
            owner = record.ledger.admission_key
            receipt = await self.receipts.create(owner, Receipt(submission_id=record.submission_id))
            if owner == key:
                break
            version += 1
        await self.versions.change(stem, lambda _: VersionHint(version=version + 1))
        return receipt

    async def _create(self, submission_id: str, key: str, event: SubmissionCreated) -> Record:
        record = admitted(event, submission_id, key, light=self.settings.light)
        place = await self.reuse.place(event.sequence, None)
        record = await self.records.create(place.noted_on(record))
        if record.ledger.admission_key == key:
            await self.uploads.join(record)  # so that no teardown takes it while this is queued
            line = LogLine(entry=f"Admitted {record.model_repo} as {submission_id}.")
            await self.journal.write(submission_id, line, once=f"{submission_id}.admitted")
        return record
