"""The stages of a submission, and what services note on the record without an event."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, Field

from modelyard.schemas.arena import Rating

Stage = Literal[
    "quantize",
    "deploy",
    "check",
    "deploy_profiler",
    "profile",
    "remove_profiler",
    "score",
    "restore",
    "release",
    "teardown",
]
Evaluation = Literal["profile", "score"]

BUILDING_STAGES: tuple[Stage, ...] = ("quantize", "deploy", "restore", "deploy_profiler")
"""Those that make something, so nothing is proven gone while one of them runs."""

REMOVING_STAGES: tuple[Stage, ...] = ("remove_profiler", "release", "teardown")
"""The deleter's. They never fail: they go on until their work is proven done."""

EVALUATION_OF: dict[Stage, Evaluation] = {
    "deploy_profiler": "profile",
    "profile": "profile",
    "score": "score",
}
"""Those whose failure leaves the model deployed."""

StageState = Literal["queued", "running", "waiting", "retrying", "done", "failed", "cancelled"]


def now() -> datetime:
    return datetime.now(UTC)


class StageRun(BaseModel, frozen=True):
    """One stage of one generation of a submission."""

    name: Stage
    state: StageState = "queued"
    start: datetime | None = None
    seconds: float | None = None
    """Time spent working, over all attempts. Queueing and waiting are left out."""
    attempts: int = 0
    """A start after waiting is no new attempt. A start after an error or a death is one."""
    forgiven: int = 0
    """Attempts before the stage last saved progress, which do not count against its bound."""
    code: str | None = None
    note: str | None = None
    """Why it failed, or last had to wait or retry."""
    blocked_by: str | None = None
    """What the operator has been told to change."""
    running_since: datetime | None = None

    @property
    def is_open(self) -> bool:
        return self.state not in ("done", "failed", "cancelled")

    @property
    def fruitless_attempts(self) -> int:
        return self.attempts - self.forgiven


class Change(BaseModel, frozen=True):
    """Anything that the lifecycle applies to a record."""

    time: AwareDatetime = Field(default_factory=now)
    generation: int | None = None


class StageStarted(Change, frozen=True):
    stage: Stage


class StagePaused(Change, frozen=True):
    """The worker has put the stage down, and its event will be delivered again."""

    stage: Stage
    state: Literal["waiting", "retrying"]
    code: str | None = None
    note: str
    blocked: bool = False


class StageFinished(Change, frozen=True):
    """The end of a stage that has no event of its own."""

    stage: Stage


class ProgressSaved(Change, frozen=True):
    """What a long stage has so far, for its next attempt to go on from."""

    stage: Stage
    state: dict[str, Any]


class Rated(Change, frozen=True):
    """Votes belong to a submission, whatever its generation."""

    rating: Rating


class ArtifactClaimed(Change, frozen=True):
    """The quantizer is about to use or make this artifact, so a teardown must look for it."""

    digest: str


class RequestRefused(Change, frozen=True):
    """An outside request is settled as refused, so that no other service can still apply it."""

    sequence: int
