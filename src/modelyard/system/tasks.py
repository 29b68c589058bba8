"""Runs coroutines together, so that none outlives its caller."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


async def guarded(work: Coroutine[Any, Any, T], *guards: Coroutine[Any, Any, NoReturn]) -> T:
    """The result of `work`, unless a guard raises first: then `work` is cancelled.

    However this ends, `work` has wholly stopped before the guards do, so a heartbeat goes on
    while a cancelled job cleans up.
    """
    worker = asyncio.create_task(work)
    watchers = [asyncio.create_task(guard) for guard in guards]
    try:
        await asyncio.wait([worker, *watchers], return_when=asyncio.FIRST_COMPLETED)
        for watcher in watchers:
            if watcher.done():
                watcher.result()
        return worker.result()
    finally:
        try:
            await stop([worker])
        finally:
            await stop(watchers)


@contextlib.asynccontextmanager
async def guarding(guard: Coroutine[Any, Any, NoReturn]) -> AsyncIterator[None]:
    """As `guarded`, for the body of an `async with`."""
    try:
        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(guard)
            yield
            watcher.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order, or the first error as it is, once the others have been stopped."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await stop(tasks)


async def for_each(things: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Work on every thing, several at a time. The first error stops the rest, and is raised."""
    left = iter(things)

    async def take_turns() -> None:
        for thing in left:
            await work(thing)

    await together(take_turns() for _ in range(at_once))


async def uninterrupted(work: Awaitable[T], hurry: Callable[[], object] | None = None) -> T:
    """Await `work`, which must end by itself. A cancellation calls `hurry`, and waits for that.

    An abandoned thread, or a server with an abandoned request, could still make something after
    the deleter has seen that nothing is left.
    """
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if hurry is not None:
            hurry()
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # retrieved, so that asyncio does not report it as lost
        raise


async def stop(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks and wait until they have ended, even if cancelled meanwhile."""
    running = list(tasks)
    interrupted = False
    while pending := [task for task in running if not task.done()]:
        for task in pending:
            task.cancel()
        try:
            # Python 3.11's wait_for, which nats-py uses, can swallow a cancellation.
            await asyncio.wait(pending, timeout=2)
        except asyncio.CancelledError:
            interrupted = True
    for task in running:
        with contextlib.suppress(asyncio.CancelledError):
            task.exception()  # retrieved, so that asyncio does not report it as lost
    if interrupted:
        raise asyncio.CancelledError
