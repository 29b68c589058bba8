"""Decides how many threads a step may use, so that busy processes do not thrash.

A step's threads meet hundreds of times. If one of them has to wait for a core, they all do.
"""

import contextlib
import fcntl
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_LOAD_SECONDS = 0.25


def usable_cores() -> int:
    """The physical cores that this process may use, within a container's quota."""
    limits = [len(_allowed_cpus()), psutil.cpu_count(logical=False) or math.inf]
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, int(min(limits)))


class CoreShare:
    """Busy predictors divide the cores equally. A lone one takes those that are left idle.

    Each busy predictor locks one byte of a file that they share. Nobody ever waits for a
    lock, and the kernel frees that of a process that dies.
    """

    def __init__(self, cores: int, ledger: Path | None = None) -> None:
        self._cores = cores
        self._seats = range(len(_allowed_cpus()))
        self._seat: int | None = None
        self._ledger: int | None = None
        self._load = _OtherLoad()
        with contextlib.suppress(OSError):  # without a ledger, the load alone decides
            ledger = ledger or Path(tempfile.gettempdir(), f"modelyard-cores-v1-{os.getuid()}")
            self._ledger = os.open(ledger, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._seat = next((seat for seat in self._seats if self._lock(seat, fcntl.LOCK_EX)), None)
        try:
            yield
        finally:
            if self._seat is not None:
                self._lock(self._seat, fcntl.LOCK_UN)

    def threads(self) -> int:
        if self._cores == 1:
            return 1
        if others := sum(self._is_taken(seat) for seat in self._seats if seat != self._seat):
            return max(1, self._cores // (others + 1))
        return max(1, min(self._cores, round(len(self._seats) - self._load.cpus())))

    def _is_taken(self, seat: int) -> bool:
        if self._lock(seat, fcntl.LOCK_SH):
            self._lock(seat, fcntl.LOCK_UN)
            return False
        return self._ledger is not None

    def _lock(self, seat: int, kind: int) -> bool:
        if self._ledger is None:
            return False
        try:
            fcntl.lockf(
                self._ledger, kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB, 1, seat
            )
        except OSError:
            return False
        return True


class _OtherLoad:
    """How many of our CPUs other processes have kept busy of late."""

    def __init__(self) -> None:
        self._since, self._spent = time.monotonic(), self._seconds()
        self._cpus = 0.0

    def cpus(self) -> float:
        if (elapsed := time.monotonic() - self._since) >= _LOAD_SECONDS:
            spent = self._seconds()
            self._cpus = (spent - self._spent) / elapsed
            self._since, self._spent = self._since + elapsed, spent
        return self._cpus

    @staticmethod
    def _seconds() -> float:
        allowed = _allowed_cpus()
        times = (cpu for i, cpu in enumerate(psutil.cpu_times(percpu=True)) if i in allowed)
        return sum(cpu.user + cpu.nice + cpu.system for cpu in times) - time.process_time()


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
