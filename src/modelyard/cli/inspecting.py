"""`status`, `logs` and `tail`."""

import json
from typing import Annotated

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show, show_json
from modelyard.errors import PermanentError

_ENVELOPE = ("subject", "time", "submission_id", "event_id", "schema_version")


@asynchronous
async def status(submission_id: options.Id, as_json: options.Json = False) -> None:
    """Print a submission's record."""
    from modelyard.cli.record_view import show_record
    from modelyard.client import Client

    async with Client() as client:
        show_record(await client.status(submission_id), as_json=as_json)


@asynchronous
async def logs(
    submission_id: options.Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more lines.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print a submission's log. With --json it is a list, or with --follow a line each."""
    from modelyard.client import Client

    async with Client() as client:
        lines = client.logs(submission_id, follow=follow)
        if as_json and not follow:
            show_json([line.as_json() async for line in lines])
            return
        async for line in lines:
            if as_json:
                show_json(line.as_json(), one_line=True)
            else:
                show(f"{line.timestamp.astimezone():%F %T} {line.level:<7} {line.entry}")


@asynchronous
async def tail(
    submission_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Only this submission's events.")
    ] = None,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Begin with the first event.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Follow the events. With --json, one per line, each with its subject."""
    from modelyard.client import Client

    async with Client() as client:
        try:
            if submission_id is not None:
                await client.status(submission_id)
        except PermanentError as error:
            if error.code != "not_found":
                raise
            say(f"{error.message} Waiting, in case it is yet to come.")
        async for event in client.tail(submission_id, from_start=from_start):
            if as_json:
                show_json(event, one_line=True)
                continue
            facts = (
                f"{key}={json.dumps(value, ensure_ascii=False)}"
                for key, value in event.items()
                if key not in _ENVELOPE and isinstance(value, str | int | float)
            )
            show(f"{event['subject']:<23} {event.get('submission_id') or '-'} {' '.join(facts)}")
