"""Servers with a known latency curve, on an event loop whose clock jumps instead of waiting."""

import asyncio
import heapq
import math
import random
import selectors
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

import numpy as np

from modelyard.services.checker.levels import Answer, Send
from modelyard.services.checker.profile import run_sweep
from modelyard.services.checker.sweep import Plan, Sweep

T = TypeVar("T")
Curve = Callable[[float], float]
"""From the requests in flight to their mean latency."""

CLUSTER = Plan(slo_seconds=3.7, max_concurrency=512, seconds=900)
FAST = Plan(slo_seconds=0.5, max_concurrency=256, seconds=300)
"""That of `modelyard profile --slo 0.5`."""
NOISE = 0.08  # puts p90 about 10% above p50, as in Chaiverse's record


def chaiverse(concurrency: float) -> float:
    """The record of chaiml-virgo-edit-v1-1e5_v3, and saturated beyond its last level."""
    means = {1: 1.6101, 3: 2.7820, 5: 4.0556, 6: 4.7892, 8: 6.4734, 10: 8.2998, 1000: 829.98}
    return float(np.interp(concurrency, list(means), list(means.values())))


def wide(concurrency: float) -> float:
    """Nearly flat at first, then bending to 3.7 s at a concurrency of 200."""
    return float((1 + (3.7**3 - 1) * (concurrency / 200) ** 3) ** (1 / 3))


def true_throughput(curve: Curve, seconds: float) -> float:
    sizes = np.arange(1, 1000)
    return float(np.interp(seconds, [curve(size) for size in sizes], sizes)) / seconds


class SimulatedServer:
    """All requests advance together, at the pace that the curve gives for their number.

    So a request that overlaps a ramp or a drain is quicker than one under the full load.
    """

    def __init__(self, curve: Curve, seed: int = 0, noise: float = NOISE) -> None:
        self.curve, self._noise = curve, noise
        self._random = random.Random(seed)
        self._open: list[tuple[float, int, asyncio.Future[None]]] = []
        self._work = self._since = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self.requests = 0

    @property
    def in_flight(self) -> int:
        return len(self._open)

    async def send(self, _client: int) -> Answer:
        self.requests += 1
        self._advance()
        work = _work(self._random, self._noise)
        entry = self._work + work, self.requests, asyncio.get_running_loop().create_future()
        heapq.heappush(self._open, entry)
        self._schedule()
        try:
            await entry[2]
        finally:
            self._advance()
            self._open.remove(entry)
            heapq.heapify(self._open)
            self._schedule()
        return Answer()

    def _advance(self) -> None:
        now = asyncio.get_running_loop().time()
        if self._open:
            self._work += (now - self._since) / self.curve(self.in_flight)
        self._since = now

    def _schedule(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._open:
            due, _, future = self._open[0]
            seconds = max(0, due - self._work) * self.curve(self.in_flight)
            self._timer = asyncio.get_running_loop().call_later(
                seconds, lambda: future.done() or future.set_result(None)
            )


class QueueingServer:
    """Works on `slots` requests at once, each for `seconds` on average. The others wait."""

    def __init__(self, slots: int, seconds: float, seed: int = 0, noise: float = NOISE) -> None:
        self._slots, self._seconds, self._noise = slots, seconds, noise
        self._free = asyncio.Semaphore(slots)
        self._random = random.Random(seed)
        self.requests = 0

    def curve(self, concurrency: float) -> float:
        return self._seconds * max(1, concurrency / self._slots)

    async def send(self, _client: int) -> Answer:
        self.requests += 1
        async with self._free:
            await asyncio.sleep(self._seconds * _work(self._random, self._noise))
        return Answer()


FAST_SERVERS: dict[str, Callable[[int, float], SimulatedServer | QueueingServer]] = {
    "queue, 1 slot": partial(QueueingServer, 1, 0.04),
    "queue, 4 slots": partial(QueueingServer, 4, 0.18),
    "queue, 8 slots": partial(QueueingServer, 8, 0.3),
    "batches, 0.1 s + 0.033 s each": partial(SimulatedServer, lambda size: 0.1 + 0.033 * size),
    "batches, 0.3 s + 0.017 s each": partial(SimulatedServer, lambda size: 0.3 + 0.017 * size),
}
"""Each takes a seed and a noise, and reaches 0.5 s at 11 to 14 clients."""


def _work(chance: random.Random, noise: float) -> float:
    """Log-normal, with a mean of 1."""
    return chance.lognormvariate(-(noise**2) / 2, noise)


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "nothing is left to happen"
        self.now = math.nextafter(self.now + timeout, math.inf)
        return []


class _SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


def simulate(work: Coroutine[Any, Any, T]) -> T:
    loop = _SimulatedLoop()
    try:
        return loop.run_until_complete(work)
    finally:
        loop.close()


async def _ignore(*_: object) -> None:
    pass


def swept(send: Send, plan: Plan = CLUSTER, kind: type[Sweep] = Sweep) -> Sweep:
    return simulate(run_sweep(send, kind(plan=plan), measured=_ignore))
