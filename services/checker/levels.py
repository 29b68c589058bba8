"""Measures one level of a profile: so many clients, each sending as soon as it is answered."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

import numpy as np

from modelyard.errors import ModelyardError
from modelyard.schemas.profile import LatencyLevel
from modelyard.system.tasks import stop

_FEWEST_TELLING_ERRORS = 5
_MOST_ERRORS_IN_A_ROW = 10  # each may be a long time-out


@dataclass(frozen=True)
class Answer:
    first_token_seconds: float | None = None
    output_tokens: int | None = None


Send = Callable[[int], Awaitable[Answer]]
"""Sends one request for the client of that number. A failure is a ModelyardError."""


@dataclass(frozen=True)
class Precision:
    """When a level has been measured well enough. A round is one answer for each client."""

    relative_error: float
    """The standard error of the mean latency, as a share of that mean."""
    fewest_rounds: int
    fewest_requests: int
    most_requests: int


@dataclass
class Level:
    """The raw timings at one concurrency."""

    concurrency: int
    sent: int = 0
    succeeded: int = 0
    errors_in_a_row: int = 0
    errors: list[ModelyardError] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    """Of the successes after each client's first request, in the order in which they ended."""
    answers: list[Answer] = field(default_factory=list)
    busy_seconds: float = 0
    """The time that clients waited for those successes, and for the failures among them."""

    @property
    def is_failing(self) -> bool:
        mostly = len(self.errors) >= _FEWEST_TELLING_ERRORS and len(self.errors) > self.succeeded
        return mostly or self.errors_in_a_row >= _MOST_ERRORS_IN_A_ROW

    def is_enough(self, precision: Precision, *, overdue: bool) -> bool:
        # Only whole rounds count: a server that batches answers its quickest requests first.
        rounds, rest = divmod(len(self.latencies), self.concurrency)
        if rest or not rounds:
            return False
        if overdue:
            return True
        count = len(self.latencies)
        if rounds < precision.fewest_rounds or count < precision.fewest_requests:
            return False
        allowed = precision.relative_error * fmean(self.latencies)
        return count >= precision.most_requests or (self.standard_error() or 0) <= allowed

    def standard_error(self) -> float | None:
        """Requests that run together are slow together, so the means of rounds have a say too."""
        starts = range(0, len(self.latencies), self.concurrency)
        rounds = [fmean(self.latencies[start : start + self.concurrency]) for start in starts]
        if len(rounds) < 2:
            return None
        return max(stdev(values) / math.sqrt(len(values)) for values in (self.latencies, rounds))

    def figures(self) -> LatencyLevel:
        # Little's law. Counting answers in a window would depend on where its edges cut a batch.
        throughput = self.concurrency * len(self.latencies) / self.busy_seconds
        first_tokens = [each.first_token_seconds for each in self.answers]
        waits = [seconds for seconds in first_tokens if seconds is not None]
        tokens = [each.output_tokens for each in self.answers if each.output_tokens is not None]
        return LatencyLevel(
            batch_size=self.concurrency,
            throughput=throughput,
            latency_mean=fmean(self.latencies),
            latency_p50=_percentile(self.latencies, 50),
            latency_p90=_percentile(self.latencies, 90),
            latency_standard_error=self.standard_error(),
            first_token_mean=fmean(waits) if waits else None,
            first_token_p90=_percentile(waits, 90) if waits else None,
            tokens_per_second=throughput * fmean(tokens) if tokens else None,
            requests=len(self.latencies),
            errors=len(self.errors),
        )


async def measure_level(
    send: Send,
    concurrency: int,
    precision: Precision,
    seconds: float,
    answered: Callable[[], None] = lambda: None,
) -> Level:
    """Load the server until the mean is precise, `seconds` are over, or most requests fail.

    Each client's first request is warm-up. Those still open at the end are dropped, so every
    request that counts ran under the full load from start to finish.
    """
    clock = asyncio.get_running_loop().time
    level, deadline, ended = Level(concurrency), clock() + seconds, False

    async def client(number: int) -> None:
        nonlocal ended
        warm = False
        while not ended:
            level.sent += 1
            started = clock()
            outcome: Answer | ModelyardError
            try:
                outcome = await send(number)
            except ModelyardError as error:
                outcome = error
            if ended:
                return
            _note(level, outcome, clock() - started if warm else None)
            warm = warm or isinstance(outcome, Answer)
            answered()
            ended = level.is_failing or level.is_enough(precision, overdue=clock() >= deadline)

    clients = [asyncio.create_task(client(number)) for number in range(concurrency)]
    try:
        done, _ = await asyncio.wait(clients, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        await stop(clients)
    return level


def _note(level: Level, outcome: Answer | ModelyardError, seconds: float | None) -> None:
    level.busy_seconds += seconds or 0
    if isinstance(outcome, ModelyardError):
        level.errors.append(outcome)
        level.errors_in_a_row += 1
        return
    level.succeeded += 1
    level.errors_in_a_row = 0
    if seconds is not None:
        level.latencies.append(seconds)
        level.answers.append(outcome)


def _percentile(values: Sequence[float], percent: int) -> float:
    return float(np.percentile(values, percent))
