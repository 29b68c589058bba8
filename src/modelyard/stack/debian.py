"""Takes programs out of Debian packages, on any Linux, with no apt and no root."""

import asyncio
import hashlib
import io
import lzma
import platform
import re
import tarfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from modelyard.errors import PermanentError, TemporaryError
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

_ARCHIVE = "https://deb.debian.org/debian"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64el", "s390x": "s390x"}
_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=15, sock_read=60)
_DOWNLOADS_AT_ONCE = 4
# Of a dependency with alternatives, the first.
_LIBRARY = re.compile(r"(?:^|, )(z?lib[^\s:,]+)")
_AR_MAGIC = b"!<arch>\n"
_AR_HEADER_BYTES = 60


async def fetch_program(name: str, suite: str) -> bytes:
    """The program `name` from the package of that name in a suite such as `stable`."""
    async with _opened(suite, name) as archive:
        files = await archive.download(name)
        return await off_loop(lambda: _program(files, name))


async def unpack(names: Sequence[str], suite: str, folder: Path) -> None:
    """Put the files of these packages under `folder`, with every library that they depend on.

    That includes the C library and its loader, so a program needs nothing from this machine.
    """
    async with _opened(suite, ", ".join(names)) as archive:
        wanted = list(names)
        for name in wanted:  # it grows
            entry = archive.entry(name)
            for field in ("Pre-Depends", "Depends"):
                libraries = dict.fromkeys(_LIBRARY.findall(entry.get(field, "")))
                wanted += [library for library in libraries if library not in wanted]

        extracting = asyncio.Lock()

        async def unpack_one(name: str) -> None:
            files = await archive.download(name)
            async with extracting:  # packages share folders, and tarfile races to make them
                await off_loop(lambda: _extract(files, folder))

        await for_each(wanted, unpack_one, _DOWNLOADS_AT_ONCE)


@dataclass(frozen=True)
class _Suite:
    """HTTPS vouches for the index, and the index's SHA-256 for each package."""

    name: str
    session: aiohttp.ClientSession
    index: bytes

    def entry(self, package: str) -> dict[str, str]:
        start = self.index.find(f"\nPackage: {package}\n".encode())
        if start < 0:
            raise PermanentError(
                "package_not_found", f"Debian {self.name} has no package {package}."
            )
        text = self.index[start : self.index.find(b"\n\n", start)].decode()
        return dict(re.findall(r"^(\S+): (.*)", text, re.MULTILINE))

    async def download(self, package: str) -> bytes:
        """The package's files, as a tar archive."""
        entry = self.entry(package)
        content = await _get(self.session, entry["Filename"])
        if await off_loop(lambda: hashlib.sha256(content).hexdigest()) != entry["SHA256"]:
            raise ValueError(f"the SHA-256 of {package} is not the one in Debian's index")
        return _data_member(content)


@asynccontextmanager
async def _opened(suite: str, wanted: str) -> AsyncIterator[_Suite]:
    architecture = _ARCHITECTURES.get(platform.machine())
    if platform.system() != "Linux" or architecture is None:
        raise PermanentError(
            "package_not_found",
            f"Debian has no build for {platform.system()} on {platform.machine()}.",
        )
    try:
        async with aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session:
            index = await _get(session, f"dists/{suite}/main/binary-{architecture}/Packages.xz")
            yield _Suite(suite, session, await off_loop(lambda: b"\n" + lzma.decompress(index)))
    except (
        aiohttp.ClientError,
        TimeoutError,
        lzma.LZMAError,
        tarfile.TarError,
        EOFError,
        ValueError,
    ) as error:
        raise TemporaryError(
            "download_failed",
            f"{wanted} could not be fetched from Debian {suite} ({str(error) or 'timed out'}).",
        ) from error


async def _get(session: aiohttp.ClientSession, path: str) -> bytes:
    async with session.get(f"{_ARCHIVE}/{path}", raise_for_status=True) as response:
        return await response.read()


def _program(archive: bytes, name: str) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for file in files:
            is_program = file.isfile() and file.name.endswith((f"/bin/{name}", f"/sbin/{name}"))
            if is_program and (content := files.extractfile(file)):
                return content.read()
    raise ValueError("the package does not hold the program")


def _extract(archive: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        for file in files:
            # An absolute link would lead to this machine's own files.
            if not (file.isdir() or file.linkname.startswith("/") or "/share/doc/" in file.name):
                files.extract(file, folder)


def _data_member(package: bytes) -> bytes:
    """A .deb is an `ar` archive: each member has a header, and is padded to an even length."""
    start = len(_AR_MAGIC)
    while header := package[start : start + _AR_HEADER_BYTES]:
        start += _AR_HEADER_BYTES
        size = int(header[48:58])
        if header.startswith(b"data.tar"):
            return package[start : start + size]
        start += size + size % 2
    raise ValueError("the package holds no files")
