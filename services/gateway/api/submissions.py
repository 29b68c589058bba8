"""Submitting models, listing them and changing them."""

import asyncio
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field, RootModel, SecretStr, field_validator

from modelyard.errors import PermanentError
from modelyard.schemas import events
from modelyard.schemas.record import Ledger, Record, Status
from modelyard.schemas.source import is_folder
from modelyard.schemas.stages import Evaluation
from modelyard.schemas.submission import Submission
from modelyard.services.gateway.api.uploads import require_whole
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.listings import Page, Search
from modelyard.state.journal import Level
from modelyard.state.uploads import gone
from modelyard.system.tasks import together

_LONGEST_TOKEN = 1024


class SubmitBody(Submission):
    hf_auth_token: SecretStr | None = Field(None, description="Opens a private or gated repo.")

    @field_validator("hf_auth_token", mode="before")
    @classmethod
    def _is_a_token(cls, token: object) -> str | None:
        text = token.strip() if isinstance(token, str) else "" if token is None else " "
        if len(text) > _LONGEST_TOKEN or not all("!" <= character <= "~" for character in text):
            raise ValueError("must be a Hub token, such as hf_abc123")
        return text or None


class PublicRecord(Record, frozen=True):
    ledger: Annotated[Ledger, Field(exclude=True)]


class Line(BaseModel, from_attributes=True):
    timestamp: datetime
    level: Level
    entry: str


class RecordWithLog(PublicRecord, frozen=True):
    logs: list[Line]


class Statuses(RootModel[dict[str, Status]]):
    """By submission id."""


class Which(BaseModel):
    stage: Evaluation | None = Field(None, description="Left out, each that the operator runs.")


class Trust(BaseModel):
    internal: bool = Field(
        True, description="False keeps the operator's folders and Hub token from an admin's too."
    )


class RecordPage(BaseModel):
    total: int
    records: list[PublicRecord]


class PinBody(BaseModel, extra="forbid"):
    pinned: bool = True


async def submit(call: Call, body: SubmitBody, query: Trust) -> PublicRecord:
    """Submit a model. A developer's counts against their quota, and cannot be a folder."""
    fields = {name: getattr(body, name) for name in Submission.model_fields}
    is_admin = call.key.role == "admin"
    if not is_admin:
        await _check_developers(call, body)
        fields["developer_uid"] = call.key.name
    await require_whole(call, body)
    created = events.SubmissionCreated(**fields, is_internal_developer=is_admin and query.internal)
    token = body.hf_auth_token.get_secret_value() if body.hf_auth_token else None
    send = partial(call.gateway.state.requests.submit, hub_token=token)
    # Shielded, or a caller who leaves could hold a place in the quota that no request takes up.
    return public(await asyncio.shield(call.gateway.quota.within(call.key, created, send)))


async def statuses(call: Call) -> web.Response:
    """The status of each of the caller's submissions."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    return (await catalog.listings.statuses(_developer(call))).response()


async def search(call: Call, query: Search) -> Page:
    """A page of the caller's submissions, the newest first."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    return await catalog.listings.search(_developer(call), query)


async def records(call: Call, query: Search) -> RecordPage:
    """A page of the caller's whole records, the newest first."""
    page = await search(call, query)
    found = await together(call.gateway.catalog.current(s.submission_id) for s in page.submissions)
    return RecordPage(total=page.total, records=[public(record) for record in found])


async def status(call: Call) -> RecordWithLog:
    """A submission's record and log."""
    record = call.record
    lines = call.gateway.state.journal.lines(call.submission_id)
    return RecordWithLog(**vars(record), logs=[Line.model_validate(line) async for line in lines])


async def deactivate(call: Call) -> PublicRecord:
    """Remove a model's service, and keep its artifact."""
    return await _ask(call, events.SubmissionDeactivate())


async def teardown(call: Call) -> PublicRecord:
    """Remove a submission's service and artifact, at whatever stage it is."""
    return await _ask(call, events.SubmissionTeardown())


async def redeploy(call: Call) -> PublicRecord:
    """Bring back a failed, inactive or torn down submission, within the quota."""
    record = call.record
    upload_id = record.submission.upload_id if record.status == "torndown" else None
    if upload_id and not await call.gateway.state.uploads.get(upload_id):
        raise gone(record.model_repo)
    request = events.SubmissionRedeploy(
        submission_id=record.submission_id, generation=record.generation
    )
    send = partial(call.gateway.state.requests.ask, record)
    return public(await asyncio.shield(call.gateway.quota.within(call.key, request, send)))


async def pin(call: Call, body: PinBody) -> PublicRecord:
    """Keep a model from being retired, or stop doing so."""
    record = await call.gateway.catalog.current(call.submission_id)
    return await _ask(replace(call, owned=record), events.SubmissionPin(pinned=body.pinned))


async def evaluate(call: Call, query: Which) -> PublicRecord:
    """Run the profile and the score again."""
    offered = call.gateway.settings.evaluations
    chosen = [stage for stage in offered if query.stage in (None, stage)]
    if not chosen:
        raise PermanentError(
            "rejected",
            f"This installation runs no {query.stage or 'profile and no score'}. "
            "The operator chooses with the setting `evaluations`.",
        )
    for stage in chosen:
        record = await _ask(call, events.StageRetry(stage=stage))
    return record


def public(record: Record) -> PublicRecord:
    return PublicRecord(**vars(record))


async def _ask(call: Call, request: events.Request) -> PublicRecord:
    record = await call.gateway.state.requests.ask(call.record, request)
    await call.gateway.catalog.mirror.catch_up_changes()  # so that the caller's next chat sees it
    return public(record)


def _developer(call: Call) -> str | None:
    return None if call.key.role == "admin" else call.key.name


async def _check_developers(call: Call, submission: Submission) -> None:
    for field in ("model_repo", "reward_repo"):
        if is_folder(getattr(submission, field) or ""):
            raise PermanentError(
                "forbidden",
                f"{field} names a folder of the server, which only its operator may submit. "
                "Upload the model to the Hub, and give its id.",
            )
    if submission.developer_uid not in (None, call.key.name):
        raise PermanentError(
            "forbidden", f"This key submits as {call.key.name}. Leave developer_uid out."
        )
    taken = submission.submission_id and await call.gateway.catalog.find(submission.submission_id)
    if taken and not call.owns(taken):
        raise PermanentError(
            "forbidden", f"The id {taken.submission_id} is taken. Pick another, or leave it out."
        )
