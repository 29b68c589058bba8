"""Chooses a profile's next level from those measured so far. No I/O."""

import math
from collections.abc import Iterator
from typing import Literal, Self

from pydantic import BaseModel

from modelyard.schemas.profile import (
    CHAIVERSE_SLO_SECONDS,
    LatencyLevel,
    Profile,
    batch_size_at,
    bracket,
    throughput_3p7s,
    throughput_at,
)
from modelyard.services.checker.levels import Level, Precision

ROUGH = Precision(relative_error=0.04, fewest_rounds=2, fewest_requests=5, most_requests=40)
FINE = Precision(relative_error=0.01, fewest_rounds=4, fewest_requests=40, most_requests=200)

_SATURATED_BELOW = 1.15  # what twice the clients add to the throughput
_NARROW = 1.12  # between levels this close, a curve is as good as straight
_FAR_BEYOND = 4  # nobody would run a server at this many times its latency target


class Plan(BaseModel, frozen=True):
    slo_seconds: float
    max_concurrency: int
    seconds: float

    @property
    def targets(self) -> tuple[float, float]:
        return self.slo_seconds, CHAIVERSE_SLO_SECONDS


class Sweep(BaseModel, frozen=True):
    """A profile so far. It is saved after every level."""

    format_version: Literal[1] = 1
    plan: Plan
    levels: tuple[LatencyLevel, ...] = ()
    """By concurrency."""
    refined: tuple[int, ...] = ()
    """The concurrencies that were measured with the FINE precision."""
    fails_at: int | None = None
    failure: str | None = None
    requests: int = 0
    errors: int = 0
    seconds: float = 0

    def next_level(self) -> tuple[int, Precision] | None:
        if not self.levels:
            return 1, ROUGH
        return next(self._wanted(), None) if self.seconds < self.plan.seconds else None

    def with_level(self, level: Level, precision: Precision, seconds: float) -> Self:
        update: dict[str, object] = {
            "requests": self.requests + level.sent,
            "errors": self.errors + len(level.errors),
            "seconds": self.seconds + seconds,
        }
        if precision == FINE:
            update["refined"] = (*self.refined, level.concurrency)
        if level.is_failing:
            update["fails_at"] = min(level.concurrency, self.fails_at or level.concurrency)
            update["failure"] = level.errors[-1].message
        else:
            levels = {each.batch_size: each for each in (*self.levels, level.figures())}
            update["levels"] = tuple(levels[size] for size in sorted(levels))
        return self.model_copy(update=update)

    def profile(self) -> Profile:
        slo = self.plan.slo_seconds
        rates = [each.tokens_per_second for each in self.levels if each.tokens_per_second]
        return Profile(
            latencies=list(self.levels),
            throughput_3p7s=throughput_3p7s(self.levels),
            throughput_3p7s_reason=self._why_no_figure(CHAIVERSE_SLO_SECONDS),
            slo_seconds=slo,
            throughput_at_slo=throughput_at(self.levels, slo),
            throughput_at_slo_reason=self._why_no_figure(slo),
            saturation_batch_size=self._saturation(),
            tokens_per_second=max(rates, default=None),
            time_to_first_token=self.levels[0].first_token_mean,
            requests=self.requests,
            errors=self.errors,
            seconds=self.seconds,
            notes=list(self._notes()),
        )

    def _wanted(self) -> Iterator[tuple[int, Precision]]:
        """What is left to measure, the most useful first."""
        higher, slowest = self._higher(), self.levels[-1].latency_mean
        rising = self._saturation() is None and slowest < _FAR_BEYOND * max(self.plan.targets)
        early = self.seconds < self.plan.seconds / 2
        if higher and (slowest < self.plan.slo_seconds or (rising and early)):
            yield higher, ROUGH
        yield from self._around(self.plan.slo_seconds)
        if higher and (slowest < CHAIVERSE_SLO_SECONDS or rising):
            yield higher, ROUGH
        yield from self._around(CHAIVERSE_SLO_SECONDS)

    def _higher(self) -> int | None:
        top = self.levels[-1].batch_size
        size = min(2 * top, self.plan.max_concurrency)
        if self.fails_at is not None:
            size = min(size, (top + self.fails_at) // 2) if self.fails_at > top * _NARROW else top
        return size if size > top else None

    def _around(self, target: float) -> Iterator[tuple[int, Precision]]:
        pair, guess = bracket(self.levels, target), batch_size_at(self.levels, target)
        if pair is None or guess is None:
            return
        low, high = (each.batch_size for each in pair)
        sizes = [low, high]
        if high > max(low + 1, low * _NARROW):
            # Aim just past the crossing, seen from the nearer level, so as to close in on it.
            margin = _NARROW ** (1 / 3)
            near_low = guess / low < high / guess
            aim = math.ceil(guess * margin) if near_low else math.floor(guess / margin)
            sizes.insert(0, min(max(aim, low + 1), high - 1))
        yield from ((size, FINE) for size in sizes if size not in self.refined)

    def _saturation(self) -> int | None:
        peak = max(each.throughput for each in self.levels)
        first = next(each for each in self.levels if each.throughput * _SATURATED_BELOW > peak)
        return first.batch_size if 2 * first.batch_size <= self.levels[-1].batch_size else None

    def _why_no_figure(self, target: float) -> str | None:
        if bracket(self.levels, target):
            return None
        first, top = self.levels[0], self.levels[-1]
        if first.latency_mean > target:
            return f"Even one request at a time takes {first.latency_mean:.2f} s."
        if top.batch_size >= self.plan.max_concurrency:
            limit = "the most allowed"
        else:
            limit = "where the time ran out" if self._higher() else "above which requests fail"
        return f"Latency is only {top.latency_mean:.2f} s at concurrency {top.batch_size}, {limit}."

    def _notes(self) -> Iterator[str]:
        if self.fails_at is not None:
            yield f"At concurrency {self.fails_at} most requests failed. {self.failure}"
        if next(self._wanted(), None):
            yield f"The sweep was cut short by its budget of {self.plan.seconds:g} s."
