"""Prints the benchmark's rows as they come, and says what makes it fail."""

import time
from dataclasses import dataclass

from benchmarks.real_size.memory import Memory, MemoryWatch
from modelyard.schemas.record import Record

GIB = 2**30

_MOST_STORED_GIB, _LEAST_STORED_RATE, _MOST_SECONDS = 22, 1.5, 480


class BenchmarkError(Exception):
    """The run proves nothing, so it ends with this message."""


@dataclass(frozen=True)
class Table:
    watch: MemoryWatch

    def head(self) -> None:
        _print("", "seconds", "device", "host GiB", "GPU GiB", "")

    async def row(
        self,
        name: str,
        since: float,
        device: str,
        note: str = "",
        *,
        seconds: float | None = None,
        pid: int | None = None,
    ) -> Memory:
        """Of the work that began at `since` and has just ended."""
        seconds = time.time() - since if seconds is None else seconds
        peak = await self.watch.peak(since, pid)
        gpu = "-" if peak.gpu is None else f"{peak.gpu / GIB:.1f}"
        _print(name, f"{seconds:.1f}", device, f"{peak.host / GIB:.1f}", gpu, note)
        return peak


def _print(name: str, seconds: str, device: str, host: str, gpu: str, note: str) -> None:
    print(f"{name:<16}{seconds:>8}  {device:<7}{host:>9}{gpu:>9}  {note}".rstrip(), flush=True)


def describe_rates(rates: dict[int, float]) -> str:
    return ", ".join(f"{rate:.2f} requests/s at {at_once}" for at_once, rate in rates.items())


def judge_targets(stored_gpu_bytes: int | None, stored_rate: float, seconds: float) -> str:
    """`stored_gpu_bytes` is None unless the full size ran on a GPU."""
    targets = (
        f"at most {_MOST_STORED_GIB} GiB of GPU memory under --weights stored",
        f"at least {_LEAST_STORED_RATE} requests/s there at 8 at once",
        f"at most {_MOST_SECONDS} s in all",
    )
    if stored_gpu_bytes is None:
        return "The targets hold only for the full size on a GPU."
    fits = stored_gpu_bytes <= _MOST_STORED_GIB * GIB
    met = fits, stored_rate >= _LEAST_STORED_RATE, seconds <= _MOST_SECONDS
    verdicts = ("Met" if each else "MISSED" for each in met)
    return "\n".join(map("{}: {}.".format, verdicts, targets))


def check_record(record: Record, *, has_gpu: bool) -> None:
    """Raise as soon as the record shows that the run cannot succeed."""
    for run in record.stages:
        if run.state == "failed":
            raise BenchmarkError(f"The stage {run.name} failed. {run.note}")
        # Nothing else is on this stack, so nothing will end and make room.
        if run.blocked_by or (run.name, run.state) == ("deploy", "waiting"):
            raise BenchmarkError(f"The stage {run.name} cannot go on. {run.note}")
    if record.family_friendly and record.family_friendly.score is None:
        raise BenchmarkError(f"The stage score gave no score. {record.family_friendly.reason}")
    for work, result in (("served", record.service), ("profiled", record.profile)):
        if has_gpu and result and not (result.device or "").startswith("cuda"):
            raise BenchmarkError(
                f"This machine has a GPU, but the model was {work} on {result.device}."
            )
