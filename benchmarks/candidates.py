"""How long a run's checkpoints take to submit, and to find: `python -m benchmarks.candidates`.

A real manager admits them over NATS. Nothing is quantized, as submitting does not wait for that.
"""

import argparse
import asyncio
import statistics
import time

from benchmarks.stubbed import stubbed_stack
from modelyard import Client
from tests.client.runs import save_run


async def main(checkpoints: int, rounds: int) -> None:
    seconds: dict[str, list[float]] = {"submitted": [], "found again": []}
    async with stubbed_stack() as stack, Client(settings=stack.settings) as client:
        await stack.start(["manager"])
        await client.newest(1)
        for number in range(rounds):
            run = save_run(stack.settings.home / f"run-{number}", *range(1, checkpoints + 1))
            for times in seconds.values():
                start = time.perf_counter()
                await client.submit_run(run)
                times.append(time.perf_counter() - start)
        assert (await client.newest(1))[1] == checkpoints * rounds
    for what, times in seconds.items():
        median = statistics.median(times)
        print(f"{checkpoints} checkpoints {what}: median {median:.3f} s, worst {max(times):.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(main(**vars(parser.parse_args())))
