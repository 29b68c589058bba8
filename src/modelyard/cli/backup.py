"""`backup` and `restore`: all that modelyard keeps in NATS, as one file here or in S3."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from modelyard.cli import options
from modelyard.cli.login import operator_settings
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show, show_json
from modelyard.errors import PermanentError
from modelyard.services import NAMES

commands = typer.Typer()
_command = commands.command(rich_help_panel="Operate")

_File = Annotated[
    str, typer.Argument(metavar="FILE", help="The backup, a zip file; or s3://BUCKET/FOLDER.")
]
_S3 = "s3://"


@_command
@asynchronous
async def backup(
    file: _File,
    as_json: options.Json = False,
    keep: Annotated[
        int | None, typer.Option(min=1, help="In S3, delete all but so many of the newest.")
    ] = None,
) -> None:
    """Copy records, events, logs, votes and keys from NATS to a file. Artifacts are not in it."""
    from modelyard.state import open_state
    from modelyard.state.backup import back_up

    settings = operator_settings("backup")
    if not file.startswith(_S3):
        if keep:
            raise typer.BadParameter("--keep is for a folder in S3, not for one file.")
        _report("Backed up", await back_up(settings, Path(file)), as_json)
        return
    from modelyard.stores.s3.backups import open_backups

    async with open_backups(file, settings) as backups, open_state(settings, "backup") as state:
        with _scratch_file(settings.home) as local:
            streams = await back_up(settings, local)
            say(f"Stored {await backups.add(local, state.installation, keep)}")
    _report("Backed up", streams, as_json)


@_command
@asynchronous
async def restore(
    file: _File,
    replace: Annotated[
        bool, typer.Option("--replace", help="First delete what modelyard keeps in this NATS.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Put a backup into a NATS on which no modelyard service runs. Of a folder, the newest."""
    from modelyard.state.backup import put_back

    settings = operator_settings("restore")
    if not file.startswith(_S3):
        _report("Restored", await put_back(settings, Path(file), NAMES, replace), as_json)
        return
    from modelyard.stores.s3.backups import open_backups

    async with open_backups(file, settings) as backups:
        with _scratch_file(settings.home) as local:
            say(f"Fetched {await backups.fetch(local)}")
            _report("Restored", await put_back(settings, local, NAMES, replace), as_json)


@contextlib.contextmanager
def _scratch_file(home: Path) -> Iterator[Path]:
    """Not in /tmp, which may be small or in memory."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".backup-") as folder:
            yield Path(folder, "backup.zip")
    except OSError as error:
        message = f"Cannot keep the backup in {home} on its way: {error.strerror}. Change `home`."
        raise PermanentError("bad_file", message) from error


def _report(verb: str, streams: dict[str, dict[str, Any]], as_json: bool) -> None:
    counts = {name: stream["state"]["messages"] for name, stream in streams.items()}
    if as_json:
        show_json(counts)
    else:
        show(f"{verb} {sum(counts.values()):,} messages in {len(counts)} streams and buckets.")
