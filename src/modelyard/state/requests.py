"""Sends a request as an outsider would, and waits for what the services make of it."""

import contextlib
import sys
import uuid
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from modelyard.bus.link import FullError
from modelyard.bus.streams import Stream
from modelyard.bus.tables import Table
from modelyard.errors import BlockedError, PermanentError, TemporaryError
from modelyard.schemas.events import Request, SubmissionCreated, parse_event
from modelyard.schemas.lifecycle import Refusal, advance
from modelyard.schemas.record import Record
from modelyard.state.durability import check_room
from modelyard.state.intake import Envelope, Intake, Receipt

TOKEN_SECONDS = 86_400
_PROMPT_SECONDS, _PATIENCE_SECONDS = 2, 30


class SourceToken(BaseModel, frozen=True):
    """A submitter's Hub token, under the record's admission key. No backup has it."""

    format_version: Literal[1] = 1
    token: str = Field(repr=False)


@dataclass(frozen=True)
class Requests:
    """Each call returns the record with the request applied, or raises why it was not."""

    events: Stream
    intake: Intake
    tokens: Table[SourceToken]

    async def submit(self, event: SubmissionCreated, hub_token: str | None = None) -> Record:
        return await self._send(event, hub_token)

    async def ask(self, record: Record, request: Request) -> Record:
        about = {"submission_id": record.submission_id, "generation": record.generation}
        request = request.model_copy(update=about)
        # The service decides, but it is slow to refuse a request that may only have come early.
        trial = advance(record, request.model_copy(update={"sequence": sys.maxsize}))
        if isinstance(trial, Refusal):
            raise PermanentError("rejected", trial.reason)
        return await self._send(request)

    async def _send(self, request: Request, hub_token: str | None = None) -> Record:
        event_id = request.event_id or uuid.uuid4().hex
        body = request.model_copy(update={"event_id": event_id}).model_dump_json().encode()
        try:
            parse_event(type(request), body)
        except ValueError as mistake:
            raise PermanentError("bad_submission", f"Bad submission: {mistake}") from mistake
        envelope = Envelope(request.subject, body, sequence=0)  # its key rests on the event's id
        if hub_token:
            await self.tokens.create(envelope.key, SourceToken(token=hub_token))
        await self.events.append(request.subject, body, message_id=event_id)
        try:
            receipt = await self._receipt(envelope)
        except FullError as error:
            queued = f"The {request.subject} stays queued, and will be carried out then."
            raise BlockedError(error.code, f"{error.message} {queued}") from error
        except TimeoutError as error:
            raise TemporaryError(
                "no_service",
                f"No service has taken up the {request.subject} in {_PATIENCE_SECONDS} s. "
                "It stays queued, and will be carried out once the services run.",
            ) from error
        record = await self.intake.records.get(receipt.submission_id or "")
        if hub_token and (record is None or record.ledger.admission_key != envelope.key):
            await self.tokens.delete(envelope.key)
        if record is None:
            raise PermanentError("rejected", receipt.refusal or "")
        return record

    async def _receipt(self, envelope: Envelope) -> Receipt:
        with contextlib.suppress(TimeoutError):
            return await self.intake.receipt(envelope, seconds=_PROMPT_SECONDS)
        await check_room(self.events.link)  # the event may have taken the last of it
        return await self.intake.receipt(envelope, seconds=_PATIENCE_SECONDS - _PROMPT_SECONDS)
