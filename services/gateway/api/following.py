"""Following the events, or one submission, as server-sent events."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field

from modelyard.errors import PermanentError
from modelyard.schemas.events import BattleVoted
from modelyard.schemas.record import Record
from modelyard.services.gateway.api.submissions import public
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.server_events import EventStream
from modelyard.services.gateway.sight import Sight
from modelyard.state.intake import Envelope
from modelyard.state.journal import LogLine, Progress
from modelyard.system.tasks import guarded, together

T = TypeVar("T", bound=Record | LogLine | Progress)

_LAST_SEQUENCE = 2**63


class From(BaseModel):
    submission_id: str | None = Field(None, description="Only this submission's events.")
    after: int | None = Field(
        None, ge=0, le=_LAST_SEQUENCE, description="An event's id; 0 is the start. Left out, now."
    )


async def events(call: Call, query: From) -> web.StreamResponse:
    """The events of the caller's submissions. `Last-Event-ID` resumes, on any replica."""
    last = _last_id(call)
    sight = Sight(call)
    if query.submission_id and not await sight.takes_in(query.submission_id):
        raise PermanentError("forbidden", f"{query.submission_id[:64]} is not your submission.")
    state = call.gateway.state
    latest = await state.events.last_sequence()
    after = min(latest, int(last) if last else latest if query.after is None else query.after)
    stream = await EventStream.open(call.request)
    await stream.write(id=after)  # a caller that is cut off before any event can resume too

    async def relay() -> None:
        async with contextlib.aclosing(state.events.read(after=after, follow=True)) as messages:
            async for message in messages:
                if message.subject == BattleVoted.subject and call.key.role != "admin":
                    continue
                sequence = message.metadata.sequence.stream
                event = await state.intake.shown(Envelope(message.subject, message.data, sequence))
                about = event.get("submission_id")
                if query.submission_id in (None, about) and await sight.takes_in(about):
                    event = await sight.of_event(event)
                    await stream.send(event, event=message.subject, event_id=sequence)

    await guarded(relay(), stream.keep_alive())
    return stream.response


async def watch(call: Call) -> web.StreamResponse:
    """A submission, live: its `record` at each change, each `log` line so far, and `progress`."""
    state, submission_id = call.gateway.state, call.submission_id
    stream, sight = await EventStream.open(call.request), Sight(call)

    async def shown(item: Record | LogLine | Progress) -> Any:
        if isinstance(item, Record):
            return await public(sight, item)
        return (await sight.of_line(item)).as_json() if isinstance(item, LogLine) else item

    async def relay(event: str, source: AsyncGenerator[T]) -> None:
        async with contextlib.aclosing(source):
            async for item in source:
                await stream.send(await shown(item), event=event)

    await together(
        [
            relay("record", state.records.scan(submission_id, follow=True)),
            relay("log", state.journal.lines(submission_id, follow=True)),
            relay("progress", state.journal.progress(submission_id)),
            stream.keep_alive(),
        ]
    )
    return stream.response


async def logs(call: Call) -> web.StreamResponse:
    """A submission's log lines, so far and to come. `Last-Event-ID` resumes, on any replica."""
    after, sight = int(_last_id(call) or 0), Sight(call)
    stream = await EventStream.open(call.request)

    async def relay() -> None:
        lines = call.gateway.state.journal.numbered(call.submission_id, after=after, follow=True)
        async with contextlib.aclosing(lines):
            async for sequence, line in lines:
                seen = await sight.of_line(line)
                await stream.send(seen.as_json(), event="log", event_id=sequence)

    await guarded(relay(), stream.keep_alive())
    return stream.response


def _last_id(call: Call) -> str | None:
    last = call.request.headers.get("Last-Event-ID")
    if last and not (last.isdecimal() and len(last) < 19):
        raise PermanentError("bad_request", "Last-Event-ID should be the id of an event.")
    return last
