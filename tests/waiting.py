"""Waits for a condition, never for a time."""

import asyncio
import inspect
import time


async def eventually(condition, seconds=90):
    """The first true value of `condition()`, which may be async."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        await asyncio.sleep(0.02)
