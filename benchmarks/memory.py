"""What a long past costs the gateway and the manager: `python -m benchmarks.memory`.

Records, votes and thumbs are written straight to NATS, and the two real services start on them.
Peaks are read from /proc, so it needs Linux.
"""

import argparse
import asyncio
import json
import re
import time
from pathlib import Path

import psutil

from benchmarks.growth import print_growth
from benchmarks.stubbed import Stack, stubbed_stack
from modelyard.arena.ratings import Method, rate
from modelyard.arena.tally import Tally
from modelyard.bus.layout import open_table
from modelyard.schemas.arena import Vote
from modelyard.schemas.stages import now
from modelyard.state.feedback import Thumb
from modelyard.state.votes import Votes
from modelyard.system.tasks import for_each
from tests.gateway.harness import deployed_record
from tests.records import ENDPOINT
from tests.waiting import eventually

PAGES = ("/submissions?search=v77", "/models/", "/leaderboard?limit=500", "/leaderboard")


def name(number: int) -> str:
    return f"some-org-some-fine-tune_v{number}"


async def fill(stack: Stack, size: int, battled: int) -> None:
    """Each model is torn down and has a thumb. The first `battled` have met one of the first 50."""
    votes, thumbs = (
        await Votes.open(stack.state.link),
        await open_table(stack.state.link, "thumbs", Thumb),
    )
    battles = [
        Vote(
            battle_id=f"b{number}",
            model_a=name(number),
            model_b=name(number % min(number, 50)),
            winner="model_a" if number % 3 else "model_b",
            ranking_group="single",
            time=now(),
        )
        for number in range(1, battled)
    ]
    for vote in battles:
        await votes.count(vote)
    ratings = rate(Tally().with_votes(battles), Method())
    usual = deployed_record(name(0), ENDPOINT)

    async def store(number: int) -> None:
        own = {"submission_id": name(number), "rating": ratings.get(name(number))}
        await stack.state.records.create(usual.model_copy(update=own | {"status": "torndown"}))
        await thumbs.create(f"{name(number)}.{number:024x}", Thumb(up=True))

    await for_each(range(size), store, 100)


def peak_megabytes(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


async def measure(size: int, battled: int) -> dict[str, float]:
    async with stubbed_stack() as stack:
        await fill(stack, size, battled)
        figures = {}
        await stack.start(["gateway", "manager"])
        assert await stack.listed() == size

        async def is_rated() -> bool:
            return (await stack.state.records.get(name(size - 1))).rating is not None

        sides = {"model_a": name(size - 1), "model_b": name(0)}
        await stack.publish("battle.voted", battle_id="last", winner="tie", **sides)
        await eventually(is_rated, seconds=600)
        await stack.records_at_rest()
        for path in PAGES:
            start = time.perf_counter()
            answer = await stack.get(path)
            figures[f"GET {path}, ms"] = 1000 * (time.perf_counter() - start)
        assert sum(row["thumbs_up"] for row in json.loads(answer).values()) == size
        return figures | {f"{n}, peak MB": peak_megabytes(p) for n, p in stack.processes}


async def main(sizes: list[int], battled: float) -> None:
    columns = [await measure(size, round(min(battled * size, size - 1))) for size in sizes]
    print_growth(sizes, columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--battled", type=float, default=1, help="The share that has had a battle.")
    asyncio.run(main(**vars(parser.parse_args())))
