"""Chooses a profile's next level from those measured so far. No I/O."""

import math
from collections.abc import Iterator
from dataclasses import replace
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
MEDIUM = Precision(relative_error=0.02, fewest_rounds=2, fewest_requests=20, most_requests=80)
FINE = Precision(relative_error=0.01, fewest_rounds=4, fewest_requests=40, most_requests=200)

_SATURATED_BELOW = 1.15  # what twice the clients add to the throughput
_NARROW = 1.12  # between levels this close, a curve is as good as straight
_FAIRLY_NARROW = 1.7  # for the second target: one level between two of the doubling gives this
_FAR_BEYOND = 4  # nobody would run a server at this many times its latency target
# What `slo_only` may spend: so many requests, or so many for each client that the target allows.
_SLO_ONLY_REQUESTS, _SLO_ONLY_ROUNDS = 780, 32
_CLIMBING_ROUNDS = 4
_SPARE_ROUNDS = 3  # a level also sends a warm-up, the rest of its last round, and one it drops


class Plan(BaseModel, frozen=True):
    slo_seconds: float
    max_concurrency: int
    seconds: float
    slo_only: bool = False
    """Seek neither Chaiverse's target nor saturation, and bound the requests."""

    @property
    def targets(self) -> tuple[float, ...]:
        return (self.slo_seconds,) if self.slo_only else (self.slo_seconds, CHAIVERSE_SLO_SECONDS)


class Sweep(BaseModel, frozen=True):
    """A profile so far. It is saved after every level."""

    format_version: Literal[1] = 1
    plan: Plan
    levels: tuple[LatencyLevel, ...] = ()
    """By concurrency."""
    refined: tuple[int, ...] = ()
    """The concurrencies that were measured with the FINE precision."""
    half_refined: tuple[int, ...] = ()
    """And those with the MEDIUM one."""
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
        if precision == MEDIUM:
            update["half_refined"] = (*self.half_refined, level.concurrency)
        elif precision.relative_error == FINE.relative_error:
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
        sought = CHAIVERSE_SLO_SECONDS in self.plan.targets
        return Profile(
            latencies=list(self.levels),
            throughput_3p7s=throughput_3p7s(self.levels) if sought else None,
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
        if self.plan.slo_only:
            if higher and slowest < self.plan.slo_seconds:
                # Few clients get few requests, which leaves more for the levels at the target.
                most = min(ROUGH.most_requests, _CLIMBING_ROUNDS * higher)
                yield higher, replace(ROUGH, most_requests=most)
            yield from self._affordable(self._around_slo())
            return
        rising = self._saturation() is None and slowest < _FAR_BEYOND * max(self.plan.targets)
        early = self.seconds < self.plan.seconds / 2
        if higher and (slowest < self.plan.slo_seconds or (rising and early)):
            yield higher, ROUGH
        yield from ((size, FINE) for size in self._around_slo())
        if higher and (slowest < CHAIVERSE_SLO_SECONDS or rising):
            yield higher, ROUGH
        yield from self._second_target()

    def _around_slo(self) -> Iterator[int]:
        sizes = self._around(self.plan.slo_seconds, _NARROW)
        return (size for size in sizes if size not in self.refined)

    def _second_target(self) -> Iterator[tuple[int, Precision]]:
        # With many clients, even a rough level has all the requests that MEDIUM would ask for.
        ample = [e.batch_size for e in self.levels if (e.requests or 0) >= MEDIUM.most_requests]
        done = {*ample, *self.refined, *self.half_refined}
        sizes = self._around(CHAIVERSE_SLO_SECONDS, _FAIRLY_NARROW)
        return ((size, MEDIUM) for size in sizes if size not in done)

    def _affordable(self, sizes: Iterator[int]) -> Iterator[tuple[int, Precision]]:
        """On a noisy server the crossing moves with each level, so it takes a limit to end."""
        for size in sizes:
            clients = batch_size_at(self.levels, self.plan.slo_seconds) or size
            allowed = max(_SLO_ONLY_REQUESTS, int(_SLO_ONLY_ROUNDS * clients))
            left = allowed - self.requests - _SPARE_ROUNDS * size
            if left >= max(FINE.most_requests // 2, FINE.fewest_rounds * size):
                yield size, replace(FINE, most_requests=min(left, FINE.most_requests))

    def _higher(self) -> int | None:
        top = self.levels[-1].batch_size
        size = min(2 * top, self.plan.max_concurrency)
        if self.fails_at is not None:
            size = min(size, (top + self.fails_at) // 2) if self.fails_at > top * _NARROW else top
        return size if size > top else None

    def _around(self, target: float, narrow: float) -> list[int]:
        """The levels on either side of `target`, after one between them if they are far apart."""
        pair, guess = bracket(self.levels, target), batch_size_at(self.levels, target)
        if pair is None or guess is None:
            return []
        low, high = (each.batch_size for each in pair)
        sizes = [low, high]
        if high > max(low + 1, low * narrow):
            # Aim just past the crossing, seen from the nearer level, so as to close in on it.
            margin = narrow ** (1 / 3)
            near_low = guess / low < high / guess
            aim = math.ceil(guess * margin) if near_low else math.floor(guess / margin)
            sizes.insert(0, min(max(aim, low + 1), high - 1))
        return sizes

    def _saturation(self) -> int | None:
        peak = max(each.throughput for each in self.levels)
        first = next(each for each in self.levels if each.throughput * _SATURATED_BELOW > peak)
        return first.batch_size if 2 * first.batch_size <= self.levels[-1].batch_size else None

    def _why_no_figure(self, target: float) -> str | None:
        if target not in self.plan.targets:
            return f"Only the target of {self.plan.slo_seconds:g} s was sought (--slo-only)."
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
        elif self.plan.slo_only and any(self._around_slo()):
            yield (
                "The server's latency varies too much to close in on the target within the "
                "requests of --slo-only. Without that flag, the figure may be more exact."
            )
