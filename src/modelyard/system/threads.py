"""Runs blocking work off the event loop without letting it outlive its caller."""

import asyncio
import threading
from collections.abc import Callable
from typing import TypeVar

from modelyard.system.tasks import uninterrupted

T = TypeVar("T")


async def off_loop(work: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Run `work` in a thread. On cancellation, set `stop` and wait until the thread has ended."""
    return await uninterrupted(asyncio.to_thread(work), stop.set if stop else None)
