"""Installs programs from conda-forge into a folder, with no conda and no root."""

from collections.abc import Sequence
from pathlib import Path

import rattler
from filelock import AsyncFileLock
from rattler import exceptions

from modelyard.errors import PermanentError, TemporaryError
from modelyard.system.files import sync, write_private
from modelyard.system.threads import off_loop

_CHANNEL = "conda-forge"
_FETCH_ERRORS = (
    exceptions.FetchRepoDataError,
    exceptions.GatewayError,
    exceptions.InstallerError,
    exceptions.IoError,
    OSError,
)


async def install(specs: Sequence[str], prefix: Path) -> None:
    """Make `prefix` hold these packages and what they need, with the programs in `prefix/bin`.

    A prefix that already holds them is left alone, without a look at the network. Processes
    that install into one prefix take turns.
    """
    prefix = await off_loop(prefix.resolve)
    wanted = ", ".join(sorted(specs))
    receipt = prefix / ".modelyard-installed-v1"
    downloads = prefix / ".downloads"
    by_hand = f"install it by hand: conda create -p {prefix} -c conda-forge {' '.join(specs)}"
    try:
        await off_loop(lambda: prefix.mkdir(parents=True, exist_ok=True))
        async with AsyncFileLock(prefix / ".modelyard-lock"):
            if await off_loop(lambda: receipt.is_file() and receipt.read_text() == wanted):
                return
            await off_loop(lambda: receipt.unlink(missing_ok=True))
            records = await rattler.solve(
                [_CHANNEL],
                specs,
                gateway=rattler.Gateway(cache_dir=downloads / "index"),
                virtual_packages=await off_loop(rattler.VirtualPackage.detect),
            )
            await rattler.install(
                records,
                prefix,
                cache_dir=downloads / "packages",
                execute_link_scripts=False,
                show_progress=False,
            )
            await off_loop(lambda: _sign(receipt, wanted))
    except exceptions.SolverError as error:
        raise PermanentError(
            "package_not_found",
            f"conda-forge has no build of {wanted} for this machine ({_one_line(error)}). "
            "Install the program another way.",
        ) from error
    except _FETCH_ERRORS as error:
        raise TemporaryError(
            "download_failed",
            f"{wanted} could not be installed from conda-forge ({_one_line(error)}). "
            f"Check the network and the folder, or {by_hand}",
        ) from error


def _sign(receipt: Path, wanted: str) -> None:
    """Only once the programs are on the disk, or a power cut could leave them empty for good."""
    for program in filter(Path.is_file, (receipt.parent / "bin").glob("*")):
        sync(program)
    write_private(receipt, wanted)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")
