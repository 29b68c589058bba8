"""Tells the disk errors that only the operator can cure from those that mean a bug."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from modelyard.errors import BlockedError

_OPERATOR_MUST_FIX = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOTDIR,
}


@contextlib.contextmanager
def using_folder(folder: Path) -> Iterator[None]:
    """A full or unwritable disk blocks the stage, rather than fail it."""
    try:
        yield
    except OSError as error:
        if error.errno not in _OPERATOR_MUST_FIX:
            raise
        raise BlockedError(
            "store_unusable",
            f"The folder {folder} cannot be used: {os.strerror(error.errno)}. "
            "Make it writable, with room to spare.",
        ) from error
