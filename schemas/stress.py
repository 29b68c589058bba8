"""What a stress check measured, as the record's `stress` holds it."""

from pydantic import BaseModel


class StressBurst(BaseModel, frozen=True):
    """Requests that were sent all at once. Times are in seconds."""

    requests: int
    failures: int
    seconds: float
    """From the first request's start to the last one's end."""
    mean: float | None = None
    slowest: float | None = None


class StressCheck(BaseModel, frozen=True):
    """The verdict, and the figures of the last round. Times are in seconds; unmeasured is None."""

    passed: bool
    code: str | None = None
    """`stress_requests_failed`, `stress_too_slow`, `stress_bad_replies` or `bad_chat_template`."""
    reason: str | None = None
    """The same as a sentence, with the figures and the cure."""
    failures: int = 0
    """Failed requests. The check ends with the first round or burst that has one."""
    mean: float | None = None
    percentiles: dict[str, float] | None = None
    """Keyed "5", "10", "20" … "90", "95" and "99", by linear interpolation."""
    latencies: list[float] = []
    """Of the requests that succeeded, in the order sent."""
    rounds: int = 0
    seconds: float | None = None
    """Of all its requests, from the warm-up to the burst."""
    gate_seconds: float
    """The most that the 70th percentile may be."""
    burst: StressBurst | None = None
    sample_message: str | None = None
    sample_reply: str | None = None
    """What the model answered to `sample_message`."""
    flags: tuple[str, ...] = ()
    """What many of its replies had wrong, such as `gibberish`. A flag alone fails no check."""
    notes: list[str] = []
