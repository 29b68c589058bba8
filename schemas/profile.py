"""What the profiler measured."""

from pydantic import BaseModel


class LatencyLevel(BaseModel, frozen=True):
    """One closed-loop concurrency, in Chaiverse's fields. Times are in seconds."""

    batch_size: int
    throughput: float
    latency_mean: float
    latency_p50: float
    latency_p90: float


class Profile(BaseModel, frozen=True):
    latencies: list[LatencyLevel]
    throughput_3p7s: float | None = None
