"""The client's sync twin, for training scripts and notebooks."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from modelyard.client.asynchronous import Client
from modelyard.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")


class _Runner:
    """An event loop in a thread of its own, so that the caller may have one too."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, call: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def iterate(self, items: AsyncGenerator[T]) -> Iterator[T]:
        async def step() -> T:
            return await anext(items)

        try:
            while True:
                yield self.run(step())
        except StopAsyncIteration:
            return
        finally:
            if not self._loop.is_closed() and not items.ag_running:  # type: ignore[attr-defined]
                self.run(items.aclose())

    def close(self) -> None:
        if threading.current_thread() is self._thread:  # the garbage collector runs anywhere
            threading.Thread(target=self.close, daemon=True).start()
            return
        self.run(self.client.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["SyncClient", P], T]:
    @functools.wraps(method)
    def call(self: "SyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._runner.run(method(self._runner.client, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncGenerator[T]],
) -> Callable[Concatenate["SyncClient", P], Iterator[T]]:
    @functools.wraps(method)
    def call(self: "SyncClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        yield from self._runner.iterate(method(self._runner.client, *args, **kwargs))

    return call


class SyncClient:
    """`Client`, with calls that block. It closes itself, at the latest when the program ends."""

    def __init__(
        self,
        nats_url: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        settings: Settings | None = None,
        url: str | None = None,
        key: str | None = None,
    ) -> None:
        self._runner = _Runner(Client(nats_url, home=home, settings=settings, url=url, key=key))
        self._close = weakref.finalize(self, self._runner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    submit = _blocking(Client.submit)
    resubmit = _blocking(Client.resubmit)
    submit_sweep = _blocking(Client.submit_sweep)
    resubmit_sweep = _blocking(Client.resubmit_sweep)
    submit_run = _blocking(Client.submit_run)
    members = _blocking(Client.members)
    deactivate = _blocking(Client.deactivate)
    redeploy = _blocking(Client.redeploy)
    teardown = _blocking(Client.teardown)
    retry = _blocking(Client.retry)
    pin = _blocking(Client.pin)
    status = _blocking(Client.status)
    wait = _blocking(Client.wait)
    ready = _blocking(Client.ready)
    chat = _blocking(Client.chat)
    newest = _blocking(Client.newest)
    list = _blocking(Client.list)
    export = _blocking(Client.export)
    compare = _blocking(Client.compare)
    start_comparison = _blocking(Client.start_comparison)
    comparison = _blocking(Client.comparison)
    comparisons = _blocking(Client.comparisons)
    wait_for_comparison = _blocking(Client.wait_for_comparison)
    cancel_comparison = _blocking(Client.cancel_comparison)
    conclude_comparison = _blocking(Client.conclude_comparison)
    report = _blocking(Client.report)
    ballot = _blocking(Client.ballot)
    vote = _blocking(Client.vote)
    watch_comparison = _iterating(Client.watch_comparison)
    watch = _iterating(Client.watch)
    watch_run = _iterating(Client.watch_run)
    progress = _iterating(Client.progress)
    logs = _iterating(Client.logs)
    tail = _iterating(Client.tail)
