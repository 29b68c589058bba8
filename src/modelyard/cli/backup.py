"""`backup` and `restore`: all that modelyard keeps in NATS, as one file."""

import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import show, show_json
from modelyard.errors import PermanentError, TemporaryError
from modelyard.services import NAMES

if TYPE_CHECKING:
    from zipfile import ZipFile

    from modelyard.bus.link import Link

commands = typer.Typer()
_command = commands.command(rich_help_panel="Operate")

_MANIFEST = "modelyard-backup.json"
_FORMAT_VERSION = 1
_LEFT_OUT = ("KV_modelyard_tokens", "KV_modelyard_leases")
_CLOCKS = ("KV_modelyard_activity", "KV_modelyard_idleness")  # nothing refers to their entries
_TRIES = 3
_CHUNK_BYTES = 64 * 1024

_File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, a zip file.")]
_Streams = dict[str, dict[str, Any]]
"""Each stream's description, by its name."""


@_command
@asynchronous
async def backup(file: _File, as_json: options.Json = False) -> None:
    """Copy records, events, logs, votes and keys from NATS to a file. Artifacts are not in it."""
    from modelyard.bus.layout import require_layout

    async with _connected() as link:
        await require_layout(link)
        for _ in range(_TRIES):
            with contextlib.suppress(_ChangedError):
                with _as_ours(f"Cannot write {file}"), _replacing(file) as archive:
                    streams = await _copy(link, archive)
                return _report("Backed up", streams, as_json)
    raise TemporaryError(
        "bus_busy",
        f"The data changed during each of {_TRIES} copies, so none was of one moment. "
        "Try again when it is quieter, or stop the services meanwhile.",
    )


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
    from zipfile import ZipFile

    async with _connected() as link:
        with _as_ours(f"Cannot restore {file}"), ZipFile(file) as archive:
            streams = _checked(archive)
            await _make_room(link, replace)
            await _put_back(link, archive, streams)
    _report("Restored", streams, as_json)


class _ChangedError(Exception):
    """Something was written during the copy, and the streams refer to each other."""


@contextlib.contextmanager
def _replacing(file: Path) -> Iterator["ZipFile"]:
    """A private archive that takes the file's place only once it is whole."""
    from tempfile import TemporaryDirectory
    from zipfile import ZipFile

    with TemporaryDirectory(dir=file.parent, prefix=".partial-") as folder:
        partial = Path(folder, "backup")
        partial.touch(mode=0o600)
        with partial.open("wb") as output:
            with ZipFile(output, "w") as archive:
                yield archive
            output.flush()
            os.fsync(output.fileno())
        partial.replace(file)


async def _copy(link: "Link", archive: "ZipFile") -> _Streams:
    from modelyard.bus.streams import Stream

    async def described() -> _Streams:
        names = [name for name in await _ours(link) if name not in _LEFT_OUT]
        return {name: await Stream(link, name).describe() for name in names}

    def moment(streams: _Streams) -> dict[str, int]:
        return {name: s["state"]["last_seq"] for name, s in streams.items() if name not in _CLOCKS}

    streams = await described()
    for name in streams:
        with archive.open(name, "w", force_zip64=True) as member:
            async for chunk in Stream(link, name).snapshot():
                member.write(chunk)
    archive.writestr(_MANIFEST, json.dumps({"format_version": _FORMAT_VERSION, "streams": streams}))
    if moment(await described()) != moment(streams):
        raise _ChangedError
    return streams


def _checked(archive: "ZipFile") -> _Streams:
    """Raises ValueError, before anything is deleted, unless the backup is whole."""
    if _MANIFEST not in archive.namelist():
        raise ValueError("`modelyard backup` did not write it")
    if damaged := archive.testzip():
        raise ValueError(f"its copy of {damaged} is damaged. Take another backup")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest.get("format_version") != _FORMAT_VERSION:
        raise ValueError("a newer modelyard wrote it. Upgrade")
    streams: _Streams = manifest["streams"]
    if missing := streams.keys() - set(archive.namelist()):
        raise ValueError(f"it lacks {min(missing)}. Take another backup")
    return streams


async def _make_room(link: "Link", replace: bool) -> None:
    import nats.errors

    from modelyard.bus.link import ping_subject

    for service in NAMES:
        with contextlib.suppress(nats.errors.NoRespondersError):
            with contextlib.suppress(TimeoutError):  # it listens, and is only slow
                await link.nats.request(ping_subject(service), timeout=1)
            raise PermanentError(
                "rejected",
                f"The {service} runs on this NATS. Stop every service, and then restore. For a "
                "local stack, restore its home folder instead, as docs/backup.md shows.",
            )
    present = await _ours(link)
    if present and not replace:
        raise PermanentError(
            "rejected",
            f"NATS at {link.address} already holds modelyard's data. "
            "To delete that and restore in its place, add --replace.",
        )
    for name in present:
        await link.jetstream.delete_stream(name)


async def _put_back(link: "Link", archive: "ZipFile", streams: _Streams) -> None:
    from modelyard.bus.streams import Stream
    from modelyard.settings import Settings

    async def chunks(name: str) -> AsyncIterator[bytes]:
        with archive.open(name) as member:
            while chunk := member.read(_CHUNK_BYTES):
                yield chunk

    here = {"num_replicas": Settings.load().nats_replicas, "placement": None}
    for name, stream in streams.items():
        await Stream(link, name).restore(stream | {"config": stream["config"] | here}, chunks(name))


async def _ours(link: "Link") -> list[str]:
    names: list[str] = []
    while page := await link.jetstream.streams_info(offset=len(names)):
        names += [stream.config.name or "" for stream in page]
    return sorted(name for name in names if name.startswith(("modelyard_", "KV_modelyard_")))


@contextlib.asynccontextmanager
async def _connected() -> AsyncIterator["Link"]:
    from modelyard.bus.endpoints import find_bus
    from modelyard.bus.link import Link
    from modelyard.settings import Settings

    settings = Settings.load()
    link = await Link.connect(settings, find_bus(settings), name="modelyard-backup", patience=30)
    try:
        yield link
    finally:
        await link.close()


@contextlib.contextmanager
def _as_ours(failure: str) -> Iterator[None]:
    from zipfile import BadZipFile

    import nats.errors

    try:
        yield
    except (nats.errors.Error, TimeoutError) as error:
        cause = getattr(error, "description", None) or str(error) or "no answer"
        message = f"{failure}: NATS failed ({cause}). Put that right, and start again."
        raise TemporaryError("bus_failed", message) from error
    except BadZipFile as error:
        message = f"{failure}: it is cut short, or `modelyard backup` did not write it."
        raise PermanentError("bad_file", message) from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PermanentError("bad_file", f"{failure}: {cause}.") from error


def _report(verb: str, streams: _Streams, as_json: bool) -> None:
    counts = {name: stream["state"]["messages"] for name, stream in streams.items()}
    if as_json:
        show_json(counts)
    else:
        show(f"{verb} {sum(counts.values()):,} messages in {len(counts)} streams and buckets.")
