"""The profile: a sweep of closed-loop levels, which can be taken up again after any of them."""

import asyncio
from collections.abc import Awaitable, Callable

from modelyard.errors import ModelyardError
from modelyard.schemas.profile import LatencyLevel
from modelyard.services.checker.levels import Send, measure_level
from modelyard.services.checker.sweep import Sweep

_LEVELS_IN_BUDGET = 5  # so that one noisy level cannot use it all up


async def run_sweep(
    send: Send,
    sweep: Sweep,
    *,
    measured: Callable[[Sweep, LatencyLevel | None], Awaitable[None]],
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Sweep:
    """Go on with `sweep` to its end. Raises the server's error if it stops answering.

    `measured` follows every level, with its figures unless it failed. `progress` gets the seconds
    spent and the budget.
    """
    clock, budget = asyncio.get_running_loop().time, sweep.plan.seconds
    began = clock() - sweep.seconds

    def answered() -> None:
        progress(round(min(clock() - began, budget)), round(budget))

    while step := sweep.next_level():
        concurrency, precision = step
        started = clock()
        seconds = min(budget / _LEVELS_IN_BUDGET, budget - sweep.seconds)
        level = await measure_level(send, concurrency, precision, seconds, answered)
        if level.is_failing:
            if concurrency == 1:
                raise level.errors[-1]
            await _check_alive(send)
        sweep = sweep.with_level(level, precision, clock() - started)
        await measured(sweep, None if level.is_failing else level.figures())
    return sweep


async def _check_alive(send: Send) -> None:
    """Tell a server that was overloaded from one that has died, which says nothing of load."""
    for pause in (0.25, 1):  # it may still be at the requests that were dropped
        try:
            await send(0)
        except ModelyardError:
            await asyncio.sleep(pause)
        else:
            return
    await send(0)


def describe_level(level: LatencyLevel) -> str:
    errors = f" {level.errors} more failed." if level.errors else ""
    return (
        f"Concurrency {level.batch_size}: mean latency {level.latency_mean:.2f} s and "
        f"{level.throughput:.2f} requests a second, over {level.requests} requests.{errors}"
    )
