"""The control plane at 1,000 and 10,000 submissions: `python -m benchmarks.control_plane`.

Stage work is stubbed (see stubbed.py), so all the time measured is modelyard's own overhead.
Each size has a stack of its own. They are timed in turns, so that a slow spell slows both.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass, field

from nats.aio.msg import Msg

from benchmarks.growth import print_growth
from benchmarks.stubbed import Stack, stubbed_stack
from modelyard import Client

SERVICES = ("manager", "gateway", "quantizer", "deployer", "checker", "scorer", "deleter")
PAGES = ("/submissions", "/submissions?search=model-77", "/models/", "/leaderboard")
TURNS = 5


@dataclass(frozen=True)
class Side:
    size: int
    stack: Stack
    client: Client
    samples: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    async def time(self, label: str, work: Awaitable[object]) -> None:
        start = time.perf_counter()
        await work
        self.samples[f"{label}, ms"].append(1000 * (time.perf_counter() - start))


def name(number: int) -> str:
    return f"model-{number}"


def ending(number: int) -> str:
    """One in 200 stays deployed, and one in 10 keeps its artifact."""
    return "deployed" if number % 200 == 0 else "inactive" if number % 10 == 0 else "torndown"


async def submit(stack: Stack, numbers: range, in_flight: int) -> None:
    """Take each submission through all its stages, as a plain NATS client would."""
    room, settled = asyncio.Semaphore(in_flight), asyncio.Semaphore(0)
    results = {"profile": "model.profiled", "score": "model.scored"}
    subjects = ["submission.deployed", *(results[each] for each in stack.settings.evaluations)]
    heard: Counter[str] = Counter()

    async def note(message: Msg) -> None:
        submission_id = json.loads(message.data)["submission_id"]
        heard[submission_id] += 1
        if heard[submission_id] == len(subjects):
            status = ending(int(submission_id.rpartition("-")[2]))
            if status != "deployed":
                verb = "deactivate" if status == "inactive" else "teardown"
                await stack.publish(f"submission.{verb}", submission_id=submission_id)
            room.release()
            settled.release()

    subscriptions = [await stack.state.link.nats.subscribe(each, cb=note) for each in subjects]
    for number in numbers:
        await room.acquire()
        fields = {"model_repo": f"org/{name(number)}", "developer_uid": f"dev-{number % 50}"}
        await stack.publish("submission.created", submission_id=name(number), **fields)
    for _ in numbers:
        await settled.acquire()
    await stack.drained()
    for subscription in subscriptions:
        await subscription.unsubscribe()


async def time_submissions(side: Side, numbers: range, in_flight: int) -> None:
    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for _, process in side.stack.processes)

    cpu, start = cpu_seconds(), time.perf_counter()
    await submit(side.stack, numbers, in_flight)
    seconds, cpu = time.perf_counter() - start, cpu_seconds() - cpu
    side.samples["per submission, ms"].append(1000 * seconds / len(numbers))
    side.samples["CPU per submission, ms"].append(1000 * cpu / len(numbers))


async def vote(stack: Stack, size: int) -> None:
    """Give each model a battle with one that stays deployed, and wait for all their ratings."""
    chance = random.Random(size)
    for number in range(1, size):
        sides = {"model_a": name(number), "model_b": name(chance.choice(range(0, number, 200)))}
        winner = chance.choice(["model_a", "model_b"])
        await stack.publish("battle.voted", battle_id=f"b{number}", winner=winner, **sides)
    await stack.drained()
    rows = [{"celo_rating": None}]
    while any(row["celo_rating"] is None for row in rows):
        await stack.records_at_rest()
        rows = json.loads(await stack.get("/leaderboard")).values()
    assert Counter(row["status"] for row in rows) == Counter(map(ending, range(size)))


async def time_reads(side: Side, turn: int) -> None:
    stack, chance = side.stack, random.Random(turn)

    async def command(*arguments: str) -> None:
        call = [sys.executable, "-m", "modelyard", *arguments]
        environment = os.environ | stack.settings.as_environment()
        subprocess.run(call, env=environment, check=True, stdout=subprocess.DEVNULL)

    for _ in range(100):
        await side.time("Client.status", side.client.status(name(chance.randrange(side.size))))
        await side.time("GET /models/ID", stack.get(f"/models/{name(chance.randrange(side.size))}"))
    await side.time("modelyard status", command("status", name(side.size // 2)))
    await side.time("modelyard list", command("list"))
    for number, path in enumerate(PAGES):
        await side.client.pin(name(0), number % 2 == 0)  # a change, so that no answer is cached
        await side.time(f"slowest GET {path}", stack.get(path))


def figures(side: Side) -> dict[str, float]:
    summed_up = {}
    for label, samples in side.samples.items():
        usual = statistics.mean if "per submission" in label else statistics.median
        summed_up[label] = max(samples) if "slowest" in label else usual(samples)
    return summed_up


async def main(sizes: list[int], in_flight: int, evaluations: list[str]) -> None:
    jobs = dict.fromkeys(("quantize_jobs", "deploy_jobs", "check_jobs"), 8)
    batch, sides = min(sizes) // TURNS, []
    async with contextlib.AsyncExitStack() as resources:
        for size in sizes:
            opening = stubbed_stack(evaluations=evaluations, **jobs)
            stack = await resources.enter_async_context(opening)
            await stack.start(SERVICES)
            await submit(stack, range(size - TURNS * batch), in_flight)
            client = await resources.enter_async_context(Client(settings=stack.settings))
            sides.append(Side(size, stack, client))
        for turn in range(TURNS):
            for side in sides:
                first = side.size - (TURNS - turn) * batch
                await time_submissions(side, range(first, first + batch), in_flight)
        for side in sides:
            await vote(side.stack, side.size)
        for turn in range(TURNS):
            for side in sides:
                await time_reads(side, turn)
        for side in sides:
            for service, process in side.stack.processes:
                side.samples[f"{service}, MB"].append(process.memory_info().rss / 1e6)
    print_growth(sizes, [figures(side) for side in sides])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--in-flight", type=int, default=32, help="Submissions under way at once.")
    parser.add_argument("--evaluations", nargs="*", default=[], choices=["profile", "score"])
    asyncio.run(main(**vars(parser.parse_args())))
