"""Keeps a request that makes something from outliving its caller."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def uninterrupted(request: Awaitable[T]) -> T:
    """Await `request`, which must have a time limit. A cancellation takes effect after it.

    A server may still carry out a request that its client has abandoned, and so make something
    after the deleter has seen that nothing is left.
    """
    task = asyncio.ensure_future(request)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # retrieved, so that asyncio does not report it as lost
        raise
