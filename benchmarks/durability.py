"""What it costs that NATS syncs each write: `python -m benchmarks.durability`.

Two local stacks, one with `nats_sync` off, are timed in turns. Each runs a manager.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from benchmarks.stubbed import Stack, stubbed_stack
from modelyard.schemas.events import SubmissionCreated
from modelyard.state.votes import Votes
from modelyard.system.tasks import for_each

TURNS = 5


async def submit(stack: Stack, name: str) -> None:
    """Until it has a record."""
    await stack.state.requests.submit(SubmissionCreated(model_repo="org/model", submission_id=name))


async def vote(stack: Stack, name: str) -> None:
    """Until NATS has acknowledged it."""
    await stack.publish("battle.voted", battle_id=name, model_a="a", model_b="b", winner="model_a")


async def median_ms(work: Callable[[str], Awaitable[None]], count: int) -> float:
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        await work(uuid.uuid4().hex)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


async def measure(stack: Stack, count: int) -> dict[str, float]:
    def names(number: int) -> list[str]:
        return [uuid.uuid4().hex for _ in range(number)]

    votes = await Votes.open(stack.state.link)
    figures = {"a submission, ms": await median_ms(partial(submit, stack), count // 10)}
    start = time.perf_counter()
    await for_each(names(count), partial(submit, stack), 16)
    figures["submissions admitted a second"] = count / (time.perf_counter() - start)
    figures["a vote, ms"] = await median_ms(partial(vote, stack), count // 10)
    await stack.drained()
    goal, start = await votes.last_vote() + 5 * count, time.perf_counter()
    await for_each(names(5 * count), partial(vote, stack), 16)
    while await votes.last_vote() < goal:
        await asyncio.sleep(0.01)
    figures["votes counted a second"] = 5 * count / (time.perf_counter() - start)
    return figures


async def bare_sync(descriptor: int, _: str) -> None:
    os.write(descriptor, bytes(1000))
    os.fsync(descriptor)


async def main(count: int) -> None:
    samples: defaultdict[str, defaultdict[bool, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    async with contextlib.AsyncExitStack() as resources:
        stacks = {}
        for syncs in (False, True):
            stack = stacks[syncs] = await resources.enter_async_context(
                stubbed_stack(nats_sync=syncs)
            )
            assert ("sync_interval" in (stack.settings.home / "nats.conf").read_text()) == syncs
            await stack.start(["manager"])
            for name in "ab":
                await submit(stack, name)
        for _ in range(TURNS):
            for syncs, stack in stacks.items():
                for label, figure in (await measure(stack, count)).items():
                    samples[label][syncs].append(figure)
    print("| Median (range) | Not synced | Synced |\n| --- | --- | --- |")
    for label, sides in samples.items():
        cells = (
            f"{statistics.median(it):.1f} ({min(it):.1f}-{max(it):.1f})" for it in sides.values()
        )
        print(f"| {label} | {' | '.join(cells)} |")
    with tempfile.TemporaryFile() as file:
        print(f"A bare fsync: {await median_ms(partial(bare_sync, file.fileno()), 200):.2f} ms.")
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=200, help="in each turn")
    asyncio.run(main(parser.parse_args().submissions))
