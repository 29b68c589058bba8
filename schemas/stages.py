"""The stage table, and what services note on the record without an event."""

from dataclasses import dataclass
from datetime import UTC, datetime
from operator import not_
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AwareDatetime, BaseModel, Field, computed_field

from modelyard.schemas.arena import Rating
from modelyard.schemas.service import ServiceFacts, ServiceId

Evaluation = Literal["profile", "score"]


@dataclass(frozen=True)
class StageKind:
    """A row of the stage table."""

    label: str
    service: str
    woken_by: tuple[str, ...]
    """The subjects of the events at which its service looks whether it is due."""
    ends_with: str | None = None
    """The subject of the event that its handler returns. Without one, that is `StageFinished`."""
    follows: str | None = None
    """The stage whose end makes it due. Without one, a rule of the lifecycle does."""
    work: Literal["builds", "removes"] | None = None
    """Nothing is proven gone while a stage that builds runs. One that removes never fails."""
    evaluation: str | None = None
    """What it helps to measure. Its failure then leaves the model deployed, and else fails it."""


_CREATED, _DEPLOYED = ("submission.created", "submission.redeploy"), "submission.deployed"
# fmt: off
STAGES = {
    "quantize": StageKind(
        "quantize", "quantizer", _CREATED, "model.quantized", work="builds"),
    "deploy": StageKind(
        "deploy", "deployer", ("model.quantized",), "service.ready", "quantize", "builds"),
    "check": StageKind(
        "check", "checker", ("service.ready",), _DEPLOYED, "deploy"),
    "restore": StageKind(
        "restore", "deployer", ("service.lost",), "service.ready", work="builds"),
    "wake": StageKind(
        "wake", "deployer", ("service.wanted",), "service.ready", work="builds"),
    "remake": StageKind(
        "remake artifact", "quantizer", ("model.damaged",), work="builds"),
    "deploy_profiler": StageKind(
        "deploy profiler", "deployer", (_DEPLOYED, "stage.retry", "service.lost"),
        "profiler.ready", work="builds", evaluation="profile"),
    "profile": StageKind(
        "profile", "checker", ("profiler.ready",), "model.profiled", "deploy_profiler",
        evaluation="profile"),
    "remove_profiler": StageKind(
        "remove profiler", "deleter", ("model.profiled", "stage.failed"), None, "profile",
        "removes"),
    "score": StageKind(
        "score", "scorer", (_DEPLOYED, "stage.retry"), "model.scored", evaluation="score"),
    "release": StageKind(
        "release", "deleter", ("submission.deactivated", "stage.failed"), work="removes"),
    "teardown": StageKind(
        "teardown", "deleter", ("submission.teardown",), "submission.torndown", work="removes"),
}
# fmt: on

if TYPE_CHECKING:
    Stage = str
else:
    Stage = Literal[tuple(STAGES)]  # what is stored takes any name, as a later release has more

BUILDING_STAGES = tuple(name for name, kind in STAGES.items() if kind.work == "builds")
STARTING_STAGES = tuple(name for name, kind in STAGES.items() if kind.ends_with == "service.ready")
REMOVING_STAGES = tuple(name for name, kind in STAGES.items() if kind.work == "removes")
EVALUATION_OF = {name: kind.evaluation for name, kind in STAGES.items() if kind.evaluation}

StageState = Literal["queued", "running", "waiting", "retrying", "done", "failed", "cancelled"]


def never_fails(stage: Stage) -> bool:
    return stage in STAGES and STAGES[stage].work == "removes"


def now() -> datetime:
    return datetime.now(UTC)


class StageRun(BaseModel, frozen=True):
    """One stage of one generation of a submission."""

    name: str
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
    paused: tuple[datetime, datetime] | None = Field(default=None, exclude_if=not_)
    """When it stood still after its start. Several waits are one, which ends with the last."""

    @computed_field
    @property
    def label(self) -> str:
        return STAGES[self.name].label if self.name in STAGES else self.name.replace("_", " ")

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
    stage: str


class StagePaused(Change, frozen=True):
    """The worker has put the stage down, and its event will be delivered again."""

    stage: str
    state: Literal["waiting", "retrying"]
    code: str | None = None
    note: str
    blocked: bool = False


class StageDelayed(Change, frozen=True):
    """Why a stage that is running gets no further. With neither field, it does again."""

    stage: str
    code: str | None = None
    note: str | None = None


class StageFinished(Change, frozen=True):
    """The end of a stage that has no event of its own."""

    stage: str


class ProgressSaved(Change, frozen=True):
    """What a long stage has so far, for its next attempt to go on from."""

    stage: str
    state: dict[str, Any]


class Rated(Change, frozen=True):
    """Votes belong to an edition, whatever its generation."""

    rating: Rating
    rated_as: str | None = None
    """The edition's name. None is the first."""


class EditionsTraced(Change, frozen=True):
    """What the events tell of a submission that release 0.1.0 redeployed."""

    editions: dict[int, str]


class ClockStepped(Change, frozen=True):
    """The wall clock has moved this far by itself while the stage ran."""

    stage: str
    seconds: float


class Charged(Change, frozen=True):
    """A cost belongs to a submission, whatever its generation."""

    device_seconds: float


class RewardTried(Change, frozen=True):
    """Why the scorer cannot use the reward model. None if it can."""

    error: str | None


class ServiceChosen(Change, frozen=True):
    """The deployer is about to use or start this service, so a teardown must look for it."""

    service: ServiceId


class ServiceChanged(Change, frozen=True):
    """What is now true of the service that is in use, or of the one that takes over from it."""

    before: ServiceId
    service: ServiceId
    endpoint: str
    address: str
    facts: ServiceFacts | None
    gpu_counts: dict[str, int] | None


class ArtifactClaimed(Change, frozen=True):
    """The quantizer is about to use or make this artifact, so a teardown must look for it."""

    digest: str


class ArtifactNeeded(Change, frozen=True):
    """A request cannot be served without a damaged file, which a remake has failed to mend."""


class RequestRefused(Change, frozen=True):
    """An outside request is settled as refused, so that no other service can still apply it."""

    sequence: int
