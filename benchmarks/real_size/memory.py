"""Samples the memory of this process's descendants, and of the GPUs, while the benchmark runs."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass
from typing import NoReturn

import psutil

from modelyard.system.gpus import find_gpus
from modelyard.system.threads import off_loop

_PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class Memory:
    host: int
    gpu: int | None


class MemoryWatch:
    """A GPU is read as a whole, because in a container nvidia-smi names no processes."""

    def __init__(self) -> None:
        self._gpu_before = _gpu_used()
        self._samples: list[tuple[float, dict[int, int], int | None]] = []

    @property
    def has_gpu(self) -> bool:
        return self._gpu_before is not None

    async def run(self) -> NoReturn:
        while True:
            await off_loop(self._sample)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def peak(self, since: float, pid: int | None = None) -> Memory:
        """From that time until now: of the process `pid`, or of all descendants together."""
        await off_loop(self._sample)  # so that the briefest stage has one
        own, hosts, gpus = os.getpid(), [], []
        for when, resident, gpu in list(self._samples):
            if when >= since:
                descendants = sum(resident.values()) - resident[own]
                hosts.append(resident.get(pid, 0) if pid else descendants)
                if gpu is not None and self._gpu_before is not None:
                    gpus.append(gpu - self._gpu_before)
        return Memory(max(hosts), max(gpus, default=None))

    def _sample(self) -> None:
        when, own, resident = time.time(), psutil.Process(), {}
        for process in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                resident[process.pid] = process.memory_info().rss
        self._samples.append((when, resident, _gpu_used()))


def _gpu_used() -> int | None:
    gpus = find_gpus()
    return sum(gpu.memory - gpu.free for gpu in gpus) if gpus else None
