"""`list`."""

import gc
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show_json, show_table

if TYPE_CHECKING:
    from modelyard.schemas.record import Record


@asynchronous
async def list_(
    failed: Annotated[
        bool,
        typer.Option("--failed", help="Only those with a failed stage, which `retry` runs again."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List all submissions, the oldest first."""
    records = await every_record()
    if failed:
        records = [record for record in records if record.error and record.status != "torndown"]
    if as_json:
        show_json([record.as_json() for record in records])
    elif not records:
        say("Nothing has failed." if failed else "Nothing yet. Try `modelyard submit MODEL`.")
    elif failed:
        errors = (
            (r.submission_id, r.status, r.error.stage, r.error.message) for r in records if r.error
        )
        show_table(("submission", "status", "failed at", "because"), errors)
    else:
        rows = (
            (r.submission_id, r.status, r.stage, f"{r.timestamp.astimezone():%F %R}", r.model_repo)
            for r in records
        )
        show_table(("submission", "status", "stage", "submitted", "model"), rows)


async def every_record() -> list["Record"]:
    from modelyard.client import Client

    gc.disable()  # it would take half the time, walking records that are all still needed
    async with Client() as client:
        return await client.list()
