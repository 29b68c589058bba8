"""`list`: a page of the newest submissions for a person, and all of them for a program."""

import gc
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show_json, show_table, status_in_words
from modelyard.schemas.flags import flags_in_words
from modelyard.system.imports import importing

if TYPE_CHECKING:
    from modelyard.schemas.record import Record

_PAGE = 20


@asynchronous
async def list_(
    failed: Annotated[
        bool,
        typer.Option("--failed", help="Only those with a failed stage, which `retry` runs again."),
    ] = False,
    as_json: options.Json = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"How many are on a page, {_PAGE} unless given.")
    ] = None,
    page: Annotated[int | None, typer.Option(min=1, help="Which page. The newest is 1.")] = None,
    every: Annotated[bool, typer.Option("--all", help="All of them, on one page.")] = False,
    sweep: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this sweep's members.")
    ] = None,
) -> None:
    """List submissions, the newest first. --json alone gives them all, the oldest first."""
    with importing():
        from modelyard.client import Client

    if every and (limit or page):
        raise typer.BadParameter("--all has no pages. Leave it out, or --limit and --page.")
    paged = bool(limit or page) or not (every or as_json or sweep)
    limit, page = limit or _PAGE, page or 1
    skip = (page - 1) * limit
    if paged and not failed and sweep is None:
        async with Client() as client:
            records, total = await client.newest(limit, skip)
    else:
        records = await every_record(sweep)
        if failed:
            records = [record for record in records if record.error and record.status != "torndown"]
        total = len(records)
        if paged or not as_json:
            records = records[::-1][skip : skip + limit if paged else None]

    if as_json:
        show_json([record.as_json() for record in records])
    elif records:
        (_show_failures if failed else _show_members if sweep else _show)(records)
    elif not total:
        say("Nothing has failed." if failed else "Nothing yet. Try `modelyard submit MODEL`.")
    sys.stdout.flush()  # so that the line below is the last, even in a pipe
    if paged and 0 < total <= skip:
        say(f"There is no page {page:,}. The last is {-(-total // limit):,}.")
    elif paged and (more := total - skip - limit) > 0:
        say(f"{more:,} more. See them with --page {page + 1}, or with --all.")


def _show(records: list["Record"]) -> None:
    headers = ["submission", "status", "stage", "submitted", "model"]
    headers += ["flags"] * any(r.flags for r in records)
    rows = (
        (
            r.submission_id,
            status_in_words(r),
            r.stage,
            f"{r.timestamp.astimezone():%F %R}",
            r.model_repo,
            flags_in_words(r.flags),
        )[: len(headers)]
        for r in records
    )
    show_table(headers, rows)


def _show_members(records: list["Record"]) -> None:
    from modelyard.cli.record_view import show_records

    show_records(records, as_json=False)


def _show_failures(records: list["Record"]) -> None:
    rows = ((r.submission_id, r.status, r.error.stage, r.error.message) for r in records if r.error)
    show_table(("submission", "status", "failed at", "because"), rows)


async def every_record(sweep: str | None = None) -> list["Record"]:
    from modelyard.client import Client

    gc.disable()  # it would take half the time, walking records that are all still needed
    async with Client() as client:
        return await (client.list() if sweep is None else client.members(sweep))
