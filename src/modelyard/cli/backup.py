"""`backup` and `restore`: all that modelyard keeps in NATS, as one file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from modelyard.cli import options
from modelyard.cli.login import operator_settings
from modelyard.cli.options import asynchronous
from modelyard.cli.output import show, show_json
from modelyard.services import NAMES

commands = typer.Typer()
_command = commands.command(rich_help_panel="Operate")

_File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, a zip file.")]


@_command
@asynchronous
async def backup(file: _File, as_json: options.Json = False) -> None:
    """Copy records, events, logs, votes and keys from NATS to a file. Artifacts are not in it."""
    from modelyard.state.backup import back_up

    _report("Backed up", await back_up(operator_settings("backup"), file), as_json)


@_command
@asynchronous
async def restore(
    file: _File,
    replace: Annotated[
        bool, typer.Option("--replace", help="First delete what modelyard keeps in this NATS.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Put a backup into a NATS on which no modelyard service runs."""
    from modelyard.state.backup import put_back

    _report("Restored", await put_back(operator_settings("restore"), file, NAMES, replace), as_json)


def _report(verb: str, streams: dict[str, dict[str, Any]], as_json: bool) -> None:
    counts = {name: stream["state"]["messages"] for name, stream in streams.items()}
    if as_json:
        show_json(counts)
    else:
        show(f"{verb} {sum(counts.values()):,} messages in {len(counts)} streams and buckets.")
