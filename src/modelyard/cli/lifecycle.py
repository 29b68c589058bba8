"""`deactivate`, `redeploy`, `retry`, `teardown` and `pin`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.submitting import report_deployment

if TYPE_CHECKING:
    from modelyard.client import Client
    from modelyard.schemas.record import Record


@asynchronous
async def deactivate(
    submission_id: options.Id, wait: options.Wait = False, as_json: options.Json = False
) -> None:
    """Stop a model's service, and keep its artifact for a redeploy."""
    from modelyard.client import Client

    async with Client() as client:
        await _report(client, await client.deactivate(submission_id), wait, as_json)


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
    submission_id: options.Id, wait: options.Wait = False, as_json: options.Json = False
) -> None:
    """Remove a submission's service and artifact, at whatever stage it is."""
    from modelyard.client import Client

    async with Client() as client:
        await _report(client, await client.teardown(submission_id), wait, as_json)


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


async def _report(client: "Client", record: "Record", wait: bool, as_json: bool) -> "Record":
    from modelyard.cli.record_view import show_record

    if wait:
        from modelyard.cli.following import follow

        record = await follow(client, record, lambda record: record.is_settled)
    show_record(record, as_json=as_json)
    return record
