"""Takes one program out of a Debian package, on any Linux, with no apt and no root."""

import hashlib
import io
import lzma
import platform
import tarfile

import aiohttp

from modelyard.errors import PermanentError, TemporaryError
from modelyard.system.threads import off_loop

_ARCHIVE = "https://deb.debian.org/debian"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64el", "s390x": "s390x"}
_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=15, sock_read=60)
_AR_MAGIC = b"!<arch>\n"
_AR_HEADER_BYTES = 60


async def fetch_program(name: str, suite: str) -> bytes:
    """The program `name` from the package of that name in a suite such as `stable`.

    HTTPS vouches for the index, and the index's SHA-256 for the package.
    """
    architecture = _ARCHITECTURES.get(platform.machine())
    if platform.system() != "Linux" or architecture is None:
        raise PermanentError(
            "package_not_found",
            f"Debian has no build for {platform.system()} on {platform.machine()}.",
        )
    try:
        async with aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session:
            index = await _get(session, f"dists/{suite}/main/binary-{architecture}/Packages.xz")
            entry = await off_loop(lambda: _find(index, name))
            if entry is None:
                raise PermanentError("package_not_found", f"Debian {suite} has no package {name}.")
            package = await _get(session, entry["Filename"])
        return await off_loop(lambda: _unpack(package, entry["SHA256"], name))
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
            f"{name} could not be fetched from Debian {suite} ({str(error) or 'timed out'}).",
        ) from error


async def _get(session: aiohttp.ClientSession, path: str) -> bytes:
    async with session.get(f"{_ARCHIVE}/{path}", raise_for_status=True) as response:
        return await response.read()


def _find(index: bytes, name: str) -> dict[str, str] | None:
    heading = f"Package: {name}\n".encode()
    with lzma.open(io.BytesIO(index)) as lines:
        if heading not in lines:  # reads up to the heading, and no further
            return None
        entry = {}
        for line in lines:
            if not line.strip():
                break
            field, _, value = line.decode().partition(":")
            entry[field] = value.strip()
        return entry


def _unpack(package: bytes, sha256: str, name: str) -> bytes:
    if hashlib.sha256(package).hexdigest() != sha256:
        raise ValueError("the package's SHA-256 is not the one in Debian's index")
    with tarfile.open(fileobj=io.BytesIO(_data_member(package))) as files:
        for file in files:
            is_program = file.isfile() and file.name.endswith((f"/bin/{name}", f"/sbin/{name}"))
            if is_program and (content := files.extractfile(file)):
                return content.read()
    raise ValueError("the package does not hold the program")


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
