"""How a long past slows `modelyard list` and a service's start: `python -m benchmarks.starts`.

Records and thumbs are written straight to NATS, and the real commands run on them. Each size has
a NATS of its own. They are timed in turns, so that a slow spell slows all.
"""

import argparse
import asyncio
import contextlib
import os
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import timedelta
from subprocess import PIPE

import psutil

from benchmarks.growth import print_growth
from benchmarks.stubbed import Stack, stubbed_stack
from modelyard.services import NAMES
from modelyard.state.feedback import Thumb, Thumbs
from modelyard.system.tasks import for_each
from tests.gateway.harness import deployed_record
from tests.records import ENDPOINT, pending
from tests.waiting import eventually

QUEUED = 50


@dataclass(frozen=True)
class Side:
    size: int
    stack: Stack
    samples: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    async def fill(self) -> None:
        """One in ten is inactive, the rest are torn down, and a few more wait in the queue."""
        usual, publish = deployed_record("usual", ENDPOINT), self.stack.state.link.jetstream.publish
        await Thumbs.open(self.stack.state.link)

        async def store(number: int) -> None:
            own = {
                "submission_id": (name := f"some-org-some-fine-tune_v{number}"),
                "status": "torndown" if number % 10 else "inactive",
                "timestamp": usual.timestamp - timedelta(minutes=self.size - number),
            }
            record, thumb = usual.model_copy(update=own), Thumb(up=True)
            await publish(f"$KV.modelyard_records.{name}", record.model_dump_json().encode())
            await publish(f"$KV.modelyard_thumbs.{name}.1", thumb.model_dump_json().encode())

        await for_each(range(self.size), store, 100)
        for number in range(QUEUED):
            await self.stack.state.records.create(pending(f"queued-{number}"))

    async def spawn(self, *arguments: str) -> asyncio.subprocess.Process:
        environment = os.environ | self.stack.settings.as_environment() | {"HF_HUB_OFFLINE": "1"}
        return await asyncio.create_subprocess_exec(
            sys.executable, "-m", "modelyard", *arguments, env=environment, stdout=PIPE, stderr=PIPE
        )

    async def time_command(self, label: str, *arguments: str) -> bytes:
        def cpu_seconds() -> float:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        cpu, start = cpu_seconds(), time.perf_counter()
        child = await self.spawn(*arguments)
        printed, said = await child.communicate()
        assert child.returncode == 0, said
        self.samples[f"{label}, s"].append(time.perf_counter() - start)
        self.samples[f"{label}, CPU s"].append(cpu_seconds() - cpu)
        return printed

    @contextlib.asynccontextmanager
    async def started(self, service: str, label: str) -> AsyncIterator[float]:
        """Gives the moment of the launch, once the service's readiness probe would pass."""
        start, said = time.perf_counter(), b""
        child = await self.spawn("service", service)
        try:
            while b"Ready." not in said or b"All checks have passed." not in said:
                said += (line := await asyncio.wait_for(child.stderr.readline(), 120))
                assert line, said
            self.samples[f"{label}, s"].append(time.perf_counter() - start)
            self.samples[f"{label}, CPU s"].append(sum(psutil.Process(child.pid).cpu_times()[:2]))
            yield start
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.terminate()
            await child.communicate()

    async def time_first_start(self) -> None:
        """With no checkpoint yet, as on data from release 0.1.0."""
        async with self.started("manager", "no checkpoint: manager ready") as start:
            await eventually(self.stack.state.records.checkpoint, seconds=600)
            self.samples["no checkpoint: one is saved, s"].append(time.perf_counter() - start)

    async def time_starts(self, services: list[str], *, whole: bool) -> None:
        for service in services:
            async with self.started(service, f"{service} ready") as start:
                if service != "gateway":
                    continue
                await self.stack.get("/me")
                self.samples["gateway knows the quotas, s"].append(time.perf_counter() - start)
                if whole:
                    assert await self.stack.listed() == self.size + QUEUED
                    self.samples["gateway has its lists, s"].append(time.perf_counter() - start)

    async def time_lists(self) -> None:
        await self.time_command("modelyard status", "status", "queued-0")
        table = await self.time_command("modelyard list", "list")
        assert table.splitlines()[1].startswith(b"queued-%d " % (QUEUED - 1))


async def main(sizes: list[int], turns: int, services: list[str]) -> None:
    async with contextlib.AsyncExitStack() as resources:
        sides = [Side(size, await resources.enter_async_context(stubbed_stack())) for size in sizes]
        for side in sides:
            await side.fill()
            await side.time_first_start()
        for turn in range(turns):
            for side in sides:
                await side.time_lists()
                await side.time_starts(services, whole=turn == 0)
    medians = [{k: statistics.median(v) for k, v in side.samples.items()} for side in sides]
    print_growth(sizes, medians)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--services", nargs="*", default=list(NAMES), choices=NAMES)
    asyncio.run(main(**vars(parser.parse_args())))
