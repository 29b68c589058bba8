"""Runs blocking work off the event loop without letting it outlive its caller."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def off_loop(work: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Run `work` in a thread. On cancellation, set `stop` and wait until the thread has ended.

    `asyncio.to_thread` alone abandons its thread, which could then write a file after the
    deleter has seen that none is left.
    """
    thread = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        if stop is not None:
            stop.set()
        while not thread.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([thread])
        if not thread.cancelled():
            thread.exception()  # retrieved, so that asyncio does not report it as lost
        raise
