"""Submitting models, listing them and changing them."""

import asyncio
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, Field, RootModel, SecretStr, field_validator, model_validator

from modelyard.errors import PermanentError
from modelyard.schemas import events
from modelyard.schemas.record import Ledger, Record, Status
from modelyard.schemas.source import is_folder
from modelyard.schemas.stages import Evaluation
from modelyard.schemas.submission import MODEL_FIELDS, Submission
from modelyard.schemas.sweep import MOST_IN_A_SWEEP, Sweep, swept
from modelyard.services.gateway.aliases import is_alias
from modelyard.services.gateway.api.calibration import require_data
from modelyard.services.gateway.api.uploads import require_whole
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.listings import Page, Search
from modelyard.services.gateway.sight import Sight
from modelyard.services.gateway.sweeps import submit_sweep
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

    @model_validator(mode="before")
    @classmethod
    def _is_no_sweep(cls, fields: object) -> object:
        if isinstance(fields, dict) and "sweep" in fields and "sweep" not in cls.model_fields:
            raise ValueError("It has a sweep, which makes several submissions. Send it to /sweeps")
        return fields

    @property
    def hub_token(self) -> str | None:
        return self.hf_auth_token.get_secret_value() if self.hf_auth_token else None


class SweepBody(SubmitBody):
    sweep: dict[str, Any] = Field(
        description=f"Lists of values by key. They may multiply to {MOST_IN_A_SWEEP} at most.",
        examples=[{"temperature": [0.7, 1.0], "min_p": [0, 0.05]}],
    )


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


class SweepRecords(BaseModel):
    sweep_id: str
    records: list[PublicRecord]


class PinBody(BaseModel, extra="forbid"):
    pinned: bool = True


async def submit(call: Call, body: SubmitBody, query: Trust) -> PublicRecord:
    """Submit a model. A developer's counts against their quota, and cannot be a folder."""
    is_internal = call.key.role == "admin" and query.internal
    submission = await _as_the_callers(call, body)
    created = events.SubmissionCreated(**dict(submission), is_internal_developer=is_internal)
    await _check_id(call, created)
    await require_data(call, created)
    send = partial(call.gateway.state.requests.submit, hub_token=body.hub_token)
    # Shielded, or a caller who leaves could hold a place in the quota that no request takes up.
    record = await asyncio.shield(call.gateway.quota.within(call.key, created, send))
    return await public(Sight(call), record)


async def sweep(call: Call, body: SweepBody, query: Trust) -> SweepRecords:
    """Submit a model once for each combination of the values in `sweep`, or not at all."""
    is_internal = call.key.role == "admin" and query.internal
    common = await _as_the_callers(call, body)
    try:
        members = Sweep(common, swept(body.sweep)).members(is_internal_developer=is_internal)
    except ValueError as error:
        raise PermanentError("bad_submission", f"Bad sweep: {error}") from error
    for member in members:
        _check_folders(call, member)
        await _check_id(call, member)
        await require_data(call, member)
    holding = partial(call.gateway.quota.holding, call.key)
    made = await asyncio.shield(submit_sweep(call.gateway.state, members, body.hub_token, holding))
    sight = Sight(call)
    shown = [await public(sight, record) for record in made]
    return SweepRecords(sweep_id=members[0].sweep_id or "", records=shown)


async def statuses(call: Call) -> web.Response:
    """The status of each of the caller's submissions."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    return (await catalog.listings.statuses(call.developer)).response()


async def search(call: Call, query: Search) -> Page:
    """A page of the caller's submissions, the newest first."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    return await catalog.listings.search(call.developer, query)


async def records(call: Call, query: Search) -> RecordPage:
    """A page of the caller's whole records, the newest first."""
    page = await search(call, query)
    found = await together(call.gateway.catalog.current(s.submission_id) for s in page.submissions)
    sight = Sight(call)
    return RecordPage(total=page.total, records=[await public(sight, each) for each in found])


async def status(call: Call) -> RecordWithLog:
    """A submission's record and log."""
    sight, lines = Sight(call), call.gateway.state.journal.lines(call.submission_id)
    logs = [Line.model_validate(await sight.of_line(line)) async for line in lines]
    return RecordWithLog(**vars(await sight.of_record(call.record)), logs=logs)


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
    record = await asyncio.shield(call.gateway.quota.within(call.key, request, send))
    return await public(Sight(call), record)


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


async def public(sight: Sight, record: Record) -> PublicRecord:
    return PublicRecord(**vars(await sight.of_record(record)))


async def _ask(call: Call, request: events.Request) -> PublicRecord:
    record = await call.gateway.state.requests.ask(call.record, request)
    await call.gateway.catalog.mirror.catch_up_changes()  # so that the caller's next chat sees it
    return await public(Sight(call), record)


async def _as_the_callers(call: Call, body: SubmitBody) -> Submission:
    given = body.model_fields_set & Submission.model_fields.keys()
    fields = {name: getattr(body, name) for name in given}
    _check_folders(call, body)
    if (developer := call.developer) is not None:
        if body.developer_uid not in (None, developer):
            message = f"This key submits as {developer}. Leave developer_uid out."
            raise PermanentError("forbidden", message)
        fields["developer_uid"] = developer
    await require_whole(call, body)
    return Submission(**fields)


def _check_folders(call: Call, submission: Submission) -> None:
    for field in MODEL_FIELDS:
        if call.key.role != "admin" and is_folder(getattr(submission, field) or ""):
            raise PermanentError(
                "forbidden",
                f"{field} names a folder of the server, which only its operator may submit. "
                "Upload the model to the Hub, and give its id.",
            )


async def _check_id(call: Call, submission: Submission) -> None:
    if is_alias(submission.submission_id or ""):
        raise PermanentError(
            "bad_submission",
            f"{submission.submission_id} has the form of a private model's alias. Pick another id.",
        )
    taken = submission.submission_id and await call.gateway.catalog.find(submission.submission_id)
    if taken and not call.owns(taken):
        raise PermanentError(
            "forbidden", f"The id {taken.submission_id} is taken. Pick another, or leave it out."
        )
