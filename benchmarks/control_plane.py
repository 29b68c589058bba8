"""The control plane at 1,000 and 10,000 submissions: `python -m benchmarks.control_plane`.

Stage work is stubbed (see stubbed.py), so all the time measured is modelyard's own overhead.
"""

import argparse
import asyncio
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp
from nats.aio.msg import Msg

from benchmarks.stubbed import Stack, stubbed_stack
from modelyard import Client
from modelyard.bus.streams import Stream
from modelyard.processes import free_port

SERVICES = ("manager", "gateway", "quantizer", "deployer", "checker", "scorer", "deleter")
PAGES = ("/submissions", "/submissions?search=model-77", "/models/", "/leaderboard")

Figures = dict[str, float]


def name(number: int) -> str:
    return f"model-{number}"


def ending(number: int) -> str:
    """One in 200 stays deployed, and one in 10 keeps its artifact."""
    return "deployed" if number % 200 == 0 else "inactive" if number % 10 == 0 else "torndown"


async def publish(stack: Stack, subject: str, **fields: object) -> None:
    await stack.bus.link.jetstream.publish(subject, json.dumps(fields).encode())


async def submit(stack: Stack, numbers: range, in_flight: int) -> Figures:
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
                await publish(stack, f"submission.{verb}", submission_id=submission_id)
            room.release()
            settled.release()

    subscriptions = [await stack.bus.link.nats.subscribe(each, cb=note) for each in subjects]
    cpu, start = cpu_seconds(stack), time.perf_counter()
    for number in numbers:
        await room.acquire()
        fields = {"model_repo": f"org/{name(number)}", "developer_uid": f"dev-{number % 50}"}
        await publish(stack, "submission.created", submission_id=name(number), **fields)
    for _ in numbers:
        await settled.acquire()
    await stack.drained()
    seconds, cpu = time.perf_counter() - start, cpu_seconds(stack) - cpu
    for subscription in subscriptions:
        await subscription.unsubscribe()
    return {
        "per submission, ms": 1000 * seconds / len(numbers),
        "CPU per submission, ms": 1000 * cpu / len(numbers),
    }


def cpu_seconds(stack: Stack) -> float:
    return sum(sum(process.cpu_times()[:2]) for _, process in stack.processes)


async def vote(stack: Stack, numbers: range) -> None:
    """Give each model a battle with one that stays deployed, and wait for all their ratings."""
    chance = random.Random(numbers.start)
    for number in numbers:
        rival = chance.choice(range(0, max(number, 1), 200))
        if rival != number:
            sides = {"model_a": name(number), "model_b": name(rival)}
            winner = chance.choice(["model_a", "model_b"])
            await publish(stack, "battle.voted", battle_id=f"b{number}", winner=winner, **sides)
    await stack.drained()
    records, written = Stream(stack.bus.link, "KV_modelyard_records"), 0
    while written != (written := await records.last_sequence()):
        await asyncio.sleep(3)


async def milliseconds(call: Callable[[], Awaitable[object]], times: int) -> list[float]:
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        await call()
        taken.append(1000 * (time.perf_counter() - start))
    return taken


async def look(stack: Stack, size: int) -> Figures:
    settings, chance = stack.settings, random.Random(size)
    figures = {}
    async with (
        Client(settings=settings) as client,
        aiohttp.ClientSession(
            f"http://127.0.0.1:{settings.gateway_port}",
            headers={"Authorization": f"Bearer {settings.admin_key.get_secret_value()}"},
            raise_for_status=True,
        ) as session,
    ):

        async def get(path: str) -> bytes:
            async with session.get(path) as response:
                return await response.read()

        async def command(*arguments: str) -> None:
            call = [sys.executable, "-m", "modelyard", *arguments]
            environment = os.environ | settings.as_environment()
            subprocess.run(call, env=environment, check=True, stdout=subprocess.DEVNULL)

        while any(r["celo_rating"] is None for r in json.loads(await get("/leaderboard")).values()):
            await asyncio.sleep(2)
        rows = json.loads(await get("/leaderboard")).values()
        assert Counter(row["status"] for row in rows) == Counter(map(ending, range(size)))
        for label, call, times in (
            ("Client.status", lambda: client.status(name(chance.randrange(size))), 500),
            ("GET /models/ID", lambda: get(f"/models/{name(chance.randrange(size))}"), 200),
            ("modelyard status", partial(command, "status", name(size // 2)), 3),
            ("modelyard list", partial(command, "list"), 1),
        ):
            figures[f"{label}, ms"] = statistics.median(await milliseconds(call, times))
        for path in PAGES:
            taken = []
            for turn in range(4):  # a record changes before each, so that no answer is cached
                await client.pin(name(0), turn % 2 == 0)
                taken += await milliseconds(partial(get, path), 1)
            figures[f"GET {path}, slowest ms"] = max(taken)
    return figures | {f"{n}, MB": p.memory_info().rss / 1e6 for n, p in stack.processes}


async def main(sizes: list[int], in_flight: int, evaluations: list[str]) -> None:
    settings = {
        "evaluations": evaluations,
        "gateway_port": free_port(),
        "admin_key": secrets.token_hex(16),
        **dict.fromkeys(("quantize_jobs", "deploy_jobs", "check_jobs"), 8),
    }
    columns: list[Figures] = []
    start, done, window = time.perf_counter(), 0, sizes[0]
    async with stubbed_stack(SERVICES, **settings) as stack:
        for size in sizes:
            if done < size - window:
                await submit(stack, range(done, size - window), in_flight)
            latest = await submit(stack, range(max(done, size - window), size), in_flight)
            print(f"{size:,} submitted after {time.perf_counter() - start:.0f} s", file=sys.stderr)
            await vote(stack, range(done, size))
            columns.append(latest | await look(stack, size))
            done = size
    print(f"{'submissions':<48}{''.join(f'{size:>10,}' for size in sizes)}     ratio")
    for label in columns[0]:
        row = [column[label] for column in columns]
        print(f"{label:<48}{''.join(f'{n:>10.2f}' for n in row)}{row[-1] / row[0]:>9.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--in-flight", type=int, default=32, help="Submissions under way at once.")
    parser.add_argument("--evaluations", nargs="*", default=[], choices=["profile", "score"])
    asyncio.run(main(**vars(parser.parse_args())))
