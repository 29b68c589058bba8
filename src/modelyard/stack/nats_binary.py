"""Finds a nats-server that is new enough, and fetches one if the machine has none."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from filelock import AsyncFileLock

from modelyard.errors import ModelyardError, PermanentError
from modelyard.stack import debian
from modelyard.system.files import replacing
from modelyard.system.threads import off_loop

_PROGRAM = "nats-server"
_OLDEST, _OLDEST_THAT_SYNCS = (2, 9), (2, 10)
_SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin")  # Debian's place, and not on a user's PATH
_DEBIAN_SUITES = ("stable", "oldstable")  # the older build runs on an older C library
_BY_HAND = (
    "Install nats-server 2.10 or later (`sudo apt install nats-server`, `sudo dnf install "
    "nats-server`, `brew install nats-server`, or a release from "
    "https://github.com/nats-io/nats-server/releases), and put it on PATH or set "
    "MODELYARD_NATS_SERVER to it."
)


async def find_nats_server(configured: Path | None, cache: Path) -> Path:
    """The configured program, else the machine's, else one that is fetched once into `cache`.

    A configured program that is too old is an error. One that was merely found is passed over,
    and so is one that cannot sync, unless there is no other.
    """
    if configured is not None:
        program = await off_loop(lambda: _locate(configured))
        if problem := await off_loop(lambda: _problem(program)):
            raise PermanentError("nats_server_unusable", f"{problem} {_BY_HAND}")
        return program

    folder = await off_loop(lambda: cache.expanduser().absolute() / _PROGRAM)
    problems: list[str] = []
    found = await off_loop(lambda: next(filter(can_sync, _installed()), None))
    try:
        found = found or await _cached_or_fetched(folder, problems)
    except OSError as error:
        problems.append(f"The cache folder {folder} cannot be written: {error.strerror}.")
    found = found or await off_loop(lambda: _first_usable(_installed(), problems))
    if found is None:
        raise PermanentError(
            "nats_server_missing",
            f"No usable nats-server was found or fetched. {' '.join(problems)} {_BY_HAND}",
        )
    return found


def can_sync(program: Path) -> bool:
    return _problem(program, _OLDEST_THAT_SYNCS) is None


async def _cached_or_fetched(folder: Path, problems: list[str]) -> Path | None:
    program = folder / _PROGRAM
    if await off_loop(lambda: _problem(program)) is None:
        return program
    await off_loop(lambda: folder.mkdir(parents=True, exist_ok=True))
    async with AsyncFileLock(folder / ".lock"):
        if await off_loop(lambda: _problem(program)) is None:
            return program
        sys.stderr.write(f"Fetching nats-server into {folder}, once.\n")
        sources = [partial(_from_conda_forge, folder)]
        sources += [partial(_from_debian, suite, folder) for suite in _DEBIAN_SUITES]
        for fetch in sources:
            try:
                fetched = await fetch()
            except ModelyardError as error:
                problems.append(error.message)
                continue
            if await off_loop(partial(_first_usable, [fetched], problems)):
                await off_loop(partial(_link, program, fetched))
                return program
    return None


async def _from_conda_forge(folder: Path) -> Path:
    from modelyard.stack import conda_forge  # rattler is slow to import, and needed once

    await conda_forge.install([_PROGRAM], folder / "conda-forge")
    return folder / "conda-forge" / "bin" / _PROGRAM


async def _from_debian(suite: str, folder: Path) -> Path:
    content = await debian.fetch_program(_PROGRAM, suite)
    program = folder / f"debian-{suite}"

    def write() -> None:
        with replacing(program, 0o755) as file:
            file.write_bytes(content)

    await off_loop(write)
    return program


def _link(link: Path, program: Path) -> None:
    """The link is made last, so that a fetch that was cut short is never taken for a whole one."""
    link.unlink(missing_ok=True)
    link.symlink_to(program.relative_to(link.parent))


def _locate(configured: Path) -> Path:
    path = configured.expanduser()
    return Path(shutil.which(path) or path).absolute()


def _installed() -> list[Path]:
    folders = dict.fromkeys([*os.get_exec_path(), *_SYSTEM_FOLDERS])
    found = (shutil.which(_PROGRAM, path=folder) for folder in folders)
    return [Path(program).absolute() for program in found if program]


def _first_usable(programs: list[Path], problems: list[str]) -> Path | None:
    for program in programs:
        if (problem := _problem(program)) is None:
            return program
        problems.append(problem)
    return None


def _problem(program: Path, oldest: tuple[int, int] = _OLDEST) -> str | None:
    """Why this program will not do, or None if it will."""
    try:
        answer = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
            check=False,
        )
    except OSError as error:
        return f"{program} cannot be run: {error.strerror}."
    except subprocess.TimeoutExpired:
        return f"{program} did not answer --version."
    version = re.search(r"nats-server\D*((\d+)\.(\d+)\S*)", answer.stdout)
    if version is None:
        said = (answer.stderr or answer.stdout).strip()[:200]
        return f"{program} gave no nats-server version, but {said!r}."
    if (int(version[2]), int(version[3])) < oldest:
        return f"{program} is nats-server {version[1]}, which is too old."
    return None
