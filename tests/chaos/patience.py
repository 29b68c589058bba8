"""Time limits that tell a product that is stuck from a machine that is busy."""

import asyncio
import contextlib
import time
from pathlib import Path

import nats.errors

from modelyard.errors import ModelyardError
from modelyard.system.tasks import guarded

_SLOWEST = 8


class StuckError(Exception):
    pass


class TooSlowError(Exception):
    pass


async def fair_sleep(seconds):
    """Only that share of the time counts in which this process got a core when it wanted one.

    Returns False if it gives up, on a machine that is too busy for even that.
    """
    left, deadline = seconds, time.monotonic() + _SLOWEST * seconds
    while left > 0 and (began := time.monotonic()) < deadline:
        ran, waited = _scheduled()
        await asyncio.sleep(min(1, left + 0.05))
        ran_now, waited_now = _scheduled()
        share = (ran_now - ran + 1) / (ran_now - ran + waited_now - waited + 1)
        left -= (time.monotonic() - began) * share
    return left <= 0


async def within(seconds, work, what):
    """The seconds are those of `fair_sleep`. `what()` says what is still wrong, for the error."""

    async def count_down():
        raise (StuckError if await fair_sleep(seconds) else TooSlowError)(what())

    return await guarded(work, count_down())


async def insist(call):
    """As a careful client does, whatever NATS answers meanwhile."""
    while True:
        with contextlib.suppress(ModelyardError, nats.errors.Error, TimeoutError):
            return await call()
        await asyncio.sleep(0.2)


async def soon(look, seconds=10):
    """The first true value of `look()`, or else its last."""
    deadline = time.monotonic() + seconds
    while not (found := look()) and time.monotonic() < deadline:
        await asyncio.sleep(0.03)
    return found


def _scheduled():
    with contextlib.suppress(FileNotFoundError):
        return map(int, Path("/proc/self/schedstat").read_text().split()[:2])
    return 0, 0
