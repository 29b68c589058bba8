"""Runs coroutines side by side, so that none outlives the request."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from modelyard.tasks import stop

T = TypeVar("T")


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order, or the first error as it is, once the others have been stopped."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await stop(tasks)
