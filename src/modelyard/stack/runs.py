"""Lets several commands share the stack that the first of them has started."""

import asyncio
import contextlib
import fcntl
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Self, TextIO

from modelyard.errors import PermanentError
from modelyard.system.files import make_folder


def lock_file(home: Path, name: str) -> TextIO:
    try:
        make_folder(home, 0o700)
        return (home / f"{name}.lock").open("w")
    except OSError as error:
        raise PermanentError(
            "bad_home",
            f"Cannot use {home}: {error.strerror}. Set MODELYARD_HOME to another folder.",
        ) from error


class Runs:
    """Each run holds a shared lock. The one that stops the stack holds it alone meanwhile."""

    def __init__(self, lock: TextIO) -> None:
        self._lock = lock

    @classmethod
    @contextlib.asynccontextmanager
    async def joined(cls, home: Path, *, alone: bool = False) -> AsyncIterator[Self]:
        """`alone` keeps others off a stack that lacks the services which they need."""
        with lock_file(home, "runs") as lock:
            runs = cls(lock)
            if not (alone and runs._try_lock(fcntl.LOCK_EX)):
                await runs._until_locked(fcntl.LOCK_SH)
            yield runs

    async def others_ended(self, say: Callable[[str], object]) -> None:
        if not self._try_lock(fcntl.LOCK_EX):
            say("Keeping the stack up until another command is done with it.")
            await self._until_locked(fcntl.LOCK_EX)

    async def _until_locked(self, kind: int) -> None:
        while not self._try_lock(kind):  # noqa: ASYNC110 (a blocking flock cannot be cancelled)
            await asyncio.sleep(0.1)

    def _try_lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._lock, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
