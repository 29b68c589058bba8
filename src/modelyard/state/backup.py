"""All that modelyard keeps in NATS, as one zip file."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from modelyard.bus.layout import as_restored, our_streams, require_layout
from modelyard.bus.link import Link, NoListenerError, bus_failures, ping_subject
from modelyard.bus.streams import Stream
from modelyard.errors import PermanentError, TemporaryError
from modelyard.settings import Settings
from modelyard.state import open_link
from modelyard.system.files import replacing

_MANIFEST = "modelyard-backup.json"
_FORMAT_VERSION = 1
_LEFT_OUT = ("KV_modelyard_tokens", "KV_modelyard_leases")
_CLOCKS = tuple(f"KV_modelyard_{name}" for name in ("activity", "idleness", "meter", "services"))
"""While no record changes, only times change in these."""
_TRIES = 3
_CHUNK_BYTES = 64 * 1024

Streams = dict[str, dict[str, Any]]
"""Each stream's description, by its name."""


async def back_up(settings: Settings, file: Path) -> Streams:
    async with open_link(settings, "backup") as link:
        await require_layout(link)
        for _ in range(_TRIES):
            with (
                contextlib.suppress(_ChangedError),
                _as_ours(f"Cannot write {file}"),
                _replacing(file) as archive,
            ):
                return await _copy(link, archive)
    raise TemporaryError(
        "bus_busy",
        f"The data changed during each of {_TRIES} copies, so none was of one moment. "
        "Try again when it is quieter, or stop the services meanwhile.",
    )


async def put_back(
    settings: Settings, file: Path, services: Iterable[str], replace: bool
) -> Streams:
    """Refuses while any of `services` runs."""
    async with open_link(settings, "backup") as link:
        with _as_ours(f"Cannot restore {file}"), ZipFile(file) as archive:
            streams = _checked(archive)
            await _make_room(link, services, replace)
            await _put_back(link, archive, streams, settings)
    return streams


class _ChangedError(Exception):
    """Something was written during the copy, and the streams refer to each other."""


@contextlib.contextmanager
def _replacing(file: Path) -> Iterator[ZipFile]:
    """A private archive that takes the file's place only once it is whole."""
    with replacing(file, 0o600) as partial, ZipFile(partial, "w") as archive:
        yield archive


async def _copy(link: Link, archive: ZipFile) -> Streams:
    async def described() -> Streams:
        names = [name for name in await our_streams(link) if name not in _LEFT_OUT]
        return {name: await Stream(link, name).describe() for name in names}

    def moment(streams: Streams) -> dict[str, int]:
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


def _checked(archive: ZipFile) -> Streams:
    """Raises ValueError, before anything is deleted, unless the backup is whole."""
    if _MANIFEST not in archive.namelist():
        raise ValueError("`modelyard backup` did not write it")
    if damaged := archive.testzip():
        raise ValueError(f"its copy of {damaged} is damaged. Take another backup")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest.get("format_version") != _FORMAT_VERSION:
        raise ValueError("a newer modelyard wrote it. Upgrade")
    streams: Streams = manifest["streams"]
    if missing := streams.keys() - set(archive.namelist()):
        raise ValueError(f"it lacks {min(missing)}. Take another backup")
    return streams


async def _make_room(link: Link, services: Iterable[str], replace: bool) -> None:

    for service in services:
        with contextlib.suppress(NoListenerError):
            with contextlib.suppress(TimeoutError):  # it listens, and is only slow
                await link.request(ping_subject(service), seconds=1)
            raise PermanentError(
                "rejected",
                f"The {service} runs on this NATS. Stop every service, and then restore. For a "
                "local stack, restore its home folder instead, as docs/backup.md shows.",
            )
    present = await our_streams(link)
    if present and not replace:
        raise PermanentError(
            "rejected",
            f"NATS at {link.address} already holds modelyard's data. "
            "To delete that and restore in its place, add --replace.",
        )
    for name in present:
        await Stream(link, name).delete()


async def _put_back(link: Link, archive: ZipFile, streams: Streams, settings: Settings) -> None:
    async def chunks(name: str) -> AsyncIterator[bytes]:
        with archive.open(name) as member:
            while chunk := member.read(_CHUNK_BYTES):
                yield chunk

    for name, stream in streams.items():
        await Stream(link, name).restore(await as_restored(link, stream, settings), chunks(name))


@contextlib.contextmanager
def _as_ours(failure: str) -> Iterator[None]:
    try:
        with bus_failures(failure):
            yield
    except BadZipFile as error:
        message = f"{failure}: it is cut short, or `modelyard backup` did not write it."
        raise PermanentError("bad_file", message) from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PermanentError("bad_file", f"{failure}: {cause}.") from error
