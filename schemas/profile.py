"""What the profiler measured, and the figures that follow from it."""

from collections.abc import Sequence
from itertools import pairwise

from pydantic import BaseModel

CHAIVERSE_SLO_SECONDS = 3.7


class LatencyLevel(BaseModel, frozen=True):
    """One closed-loop concurrency, in Chaiverse's fields and some more. Times are in seconds."""

    batch_size: int
    throughput: float
    """Requests that succeed, a second."""
    latency_mean: float
    latency_p50: float
    latency_p90: float
    latency_standard_error: float | None = None
    first_token_mean: float | None = None
    first_token_p90: float | None = None
    tokens_per_second: float | None = None
    """Generated tokens, over all samples."""
    requests: int | None = None
    """Those that the figures rest on: no warm-up, drain or error is among them."""
    errors: int | None = None


class Profile(BaseModel, frozen=True):
    latencies: list[LatencyLevel]
    throughput_3p7s: float | None = None
    """Chaiverse's figure: the concurrency at a mean latency of 3.7 s, over 3.7."""
    throughput_3p7s_reason: str | None = None
    """Why there is no figure."""
    slo_seconds: float | None = None
    throughput_at_slo: float | None = None
    """The same at `slo_seconds`."""
    throughput_at_slo_reason: str | None = None
    saturation_batch_size: int | None = None
    """The least concurrency that gives nearly all the throughput. None if it was still rising."""
    tokens_per_second: float | None = None
    """At the level where that is highest."""
    time_to_first_token: float | None = None
    """The mean, with one request at a time."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    best_of: int | None = None
    requests: int | None = None
    """All that the sweep sent."""
    errors: int | None = None
    seconds: float | None = None
    device: str | None = None
    """That of the service which was measured, as the record's `service` names devices."""
    reused: bool = False
    """It was measured for another submission of the same weights, hardware and request shape."""
    notes: list[str] = []


def bracket(
    levels: Sequence[LatencyLevel], seconds: float
) -> tuple[LatencyLevel, LatencyLevel] | None:
    """The neighbouring levels between which the mean latency first reaches `seconds`."""
    ordered = sorted(levels, key=lambda level: level.batch_size)
    pairs = pairwise([*ordered[:1], *ordered])  # a lone level may be exactly on it
    return next(((a, b) for a, b in pairs if a.latency_mean <= seconds <= b.latency_mean), None)


def batch_size_at(levels: Sequence[LatencyLevel], seconds: float) -> float | None:
    """The concurrency whose mean latency is `seconds`, by linear interpolation."""
    if (pair := bracket(levels, seconds)) is None:
        return None
    low, high = pair
    rise = high.latency_mean - low.latency_mean
    share = (seconds - low.latency_mean) / rise if rise else 0
    return low.batch_size + share * (high.batch_size - low.batch_size)


def throughput_at(levels: Sequence[LatencyLevel], seconds: float) -> float | None:
    """Requests a second at a mean latency of `seconds`. None outside the measured range."""
    batch_size = batch_size_at(levels, seconds)
    return None if batch_size is None else batch_size / seconds


def throughput_3p7s(levels: Sequence[LatencyLevel]) -> float | None:
    """Chaiverse's figure, with its rounding."""
    throughput = throughput_at(levels, CHAIVERSE_SLO_SECONDS)
    return None if throughput is None else round(throughput, 2)
