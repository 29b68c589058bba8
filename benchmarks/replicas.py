"""How much faster replicas drain a queue: `python -m benchmarks.replicas`.

Each replica is a process that takes one job at a time. The job is stubbed, and only waits.
"""

import argparse
import asyncio
import statistics
import time
from collections import Counter

from benchmarks.stubbed import stubbed_stack


async def seconds_to_drain(replicas: int, jobs: int, job_seconds: float) -> float:
    """From the first `submission.created` to the last ack, with the replicas already running."""
    async with stubbed_stack(quantize_jobs=1) as stack:
        await stack.start(["manager", *["quantizer"] * replicas], job_seconds)
        start = time.perf_counter()
        for number in range(jobs):
            await stack.publish("submission.created", model_repo=f"org/model-{number}")
        await stack.drained()
        seconds = time.perf_counter() - start
        runs = [record.run_of("quantize") async for record in stack.state.records.scan()]
        ends = Counter((run.state, run.attempts) for run in runs)
        assert ends == {("done", 1): jobs}, f"each job should be done once: {ends}"
        return seconds


async def main(jobs: int, job_seconds: float, runs: int) -> None:
    print(f"{jobs} jobs that wait {job_seconds:g} s each; the median of {runs}")
    print("replicas  seconds  speed-up")
    medians = {}
    for replicas in (1, 4):
        times = [await seconds_to_drain(replicas, jobs, job_seconds) for _ in range(runs)]
        medians[replicas] = statistics.median(times)
        print(f"{replicas:>8} {medians[replicas]:>8.2f} {medians[1] / medians[replicas]:>8.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=80)
    parser.add_argument("--job-seconds", type=float, default=0.25)
    parser.add_argument("--runs", type=int, default=1)
    asyncio.run(main(**vars(parser.parse_args())))
