"""`deactivate`, `redeploy`, `retry`, `teardown` and `pin`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.submitting import report_deployment

if TYPE_CHECKING:
    from modelyard.cli.removing import Verb
    from modelyard.client import Client
    from modelyard.schemas.record import Record

_First = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="A submission's or a sweep's id.")
]
_More = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="More of them.")]
_Sweeps = Annotated[
    list[str] | None, typer.Option("--sweep", metavar="ID", help="A sweep's members.")
]
_All = Annotated[bool, typer.Option("--all", help="Every one. With a developer's key, their own.")]
_Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before removing many.")]


@asynchronous
async def deactivate(
    submission_id: _First = None,
    wait: options.Wait = False,
    as_json: options.Json = False,
    more: _More = None,
    sweeps: _Sweeps = None,
    every: _All = False,
    yes: _Yes = False,
) -> None:
    """Stop a model's service, and keep its artifact for a redeploy."""
    await _remove("deactivate", submission_id, more, sweeps, every, yes, wait, as_json)


@asynchronous
async def redeploy(
    submission_id: options.Id, wait: options.Wait = False, as_json: options.Json = False
) -> None:
    """Bring back a failed, inactive or torn down submission."""
    from modelyard.client import Client

    async with Client() as client:
        await report_deployment(client, await client.redeploy(submission_id), wait, as_json)


@asynchronous
async def teardown(
    submission_id: _First = None,
    wait: options.Wait = False,
    as_json: options.Json = False,
    more: _More = None,
    sweeps: _Sweeps = None,
    every: _All = False,
    yes: _Yes = False,
) -> None:
    """Remove a submission's service and artifact, at whatever stage it is."""
    await _remove("teardown", submission_id, more, sweeps, every, yes, wait, as_json)


@asynchronous
async def retry(
    submission_id: options.Id,
    stage: Annotated[
        Literal["profile", "score"] | None, typer.Argument(help="Left out, whatever has failed.")
    ] = None,
    wait: options.Wait = False,
    as_json: options.Json = False,
) -> None:
    """Run what has failed again, or the profile or the score."""
    from modelyard.client import Client

    async with Client() as client:
        record = await _report(client, await client.retry(submission_id, stage), wait, as_json)
    if wait and record.error is not None:
        raise typer.Exit(1)


@asynchronous
async def pin(
    submission_id: options.Id,
    off: Annotated[bool, typer.Option("--off", help="Take the pin away.")] = False,
    as_json: options.Json = False,
) -> None:
    """Keep a model from being retired."""
    from modelyard.client import Client

    async with Client() as client:
        await _report(client, await client.pin(submission_id, not off), False, as_json)


async def _remove(
    verb: "Verb",
    first: str | None,
    more: list[str] | None,
    sweeps: list[str] | None,
    every: bool,
    yes: bool,
    wait: bool,
    as_json: bool,
) -> None:
    names = [] if first is None else [first, *(more or ())]
    if every == bool(names or sweeps):
        wrong = "--all takes no ids. Leave one out." if every else "Give ids, --sweep ID or --all."
        raise typer.BadParameter(wrong)
    from modelyard.cli import removing
    from modelyard.client import Client

    async with Client() as client:
        if len(names) == 1 and not sweeps and not await removing.names_a_sweep(client, names[0]):
            ask = client.deactivate if verb == "deactivate" else client.teardown
            await _report(client, await ask(names[0]), wait, as_json)
            return
        records = await removing.chosen(client, verb, names, sweeps or ())
        if records and not yes:
            removing.confirm(verb, records)
        await removing.remove(client, verb, records, wait, as_json)


async def _report(client: "Client", record: "Record", wait: bool, as_json: bool) -> "Record":
    from modelyard.cli.record_view import show_record

    if wait:
        from modelyard.cli.following import follow

        record = await follow(client, record, lambda record: record.is_settled)
    show_record(record, as_json=as_json)
    return record
