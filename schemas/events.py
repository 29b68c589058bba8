"""The events on the bus: flat JSON, each kind on a subject of its own."""

import json
from operator import not_
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from modelyard.schemas.arena import Winner
from modelyard.schemas.artifact import Fidelity, ModelFacts
from modelyard.schemas.calibration import Calibrated
from modelyard.schemas.extent import check_extent
from modelyard.schemas.ids import SubmissionId
from modelyard.schemas.mistakes import explain
from modelyard.schemas.profile import Profile
from modelyard.schemas.prompting import Formatter, GenerationParams
from modelyard.schemas.score import Score
from modelyard.schemas.service import ServiceFacts
from modelyard.schemas.stages import Change, Evaluation
from modelyard.schemas.stress import StressCheck
from modelyard.schemas.submission import Submission

MAX_REQUEST_BYTES = 64 * 1024
"""A record holds a submission three times over, and must fit into one NATS message."""
MAX_EVENT_BYTES = 96 * 1024
"""That message also holds the result of each stage."""
MAX_EVENT_VALUES = 5000


class Event(Change, frozen=True):
    """What every event carries. Fields that a reader does not know are ignored."""

    subject: ClassVar[str]

    event_id: str | None = Field(default=None, max_length=200)
    schema_version: Literal[1] = 1
    submission_id: SubmissionId | None = None

    def describe(self) -> str:
        """The line that the event adds to its submission's log."""
        return self.subject


class Request(Event, frozen=True):
    """An event that anyone may publish."""

    sequence: int = Field(default=0, exclude=True)
    """Its place in the stream, which the reader fills in. That orders requests."""


class SubmissionCreated(Submission, Request, frozen=True, extra="forbid"):
    """Admits a submission. Without a `submission_id` it is given one."""

    subject = "submission.created"
    is_internal_developer: bool = True
    """False keeps the operator's folders and Hub token out of the submission's reach."""

    @property
    def submission(self) -> Submission:
        return Submission(**{name: getattr(self, name) for name in Submission.model_fields})


class SubmissionDeactivate(Request, frozen=True):
    """Takes a deployed model off its service, which goes with its last user."""

    subject = "submission.deactivate"
    reason: str = Field(default="Deactivated on request.", max_length=2000)


class SubmissionRedeploy(Request, frozen=True):
    """Starts the next generation of a failed, inactive or torn down submission."""

    subject = "submission.redeploy"


class SubmissionTeardown(Request, frozen=True):
    """Removes the services and artifacts that only it uses, at whatever stage it is."""

    subject = "submission.teardown"
    reason: str = Field(default="Torn down on request.", max_length=2000)


class SubmissionPin(Request, frozen=True):
    """A pinned model is never retired."""

    subject = "submission.pin"
    pinned: bool = True


class StageRetry(Request, frozen=True):
    """Runs the profile or the score again."""

    subject = "stage.retry"
    stage: Evaluation


class SubmissionRejected(Event, frozen=True):
    """An event was malformed, or a request did not apply."""

    subject = "submission.rejected"
    reason: str
    rejected_subject: str
    rejected_sequence: int
    rejected_event_id: str | None = None

    def describe(self) -> str:
        return f"Rejected {self.rejected_subject}: {self.reason}"


class Artifact(BaseModel, frozen=True):
    """A finished artifact, as one submission sees it."""

    uri: str
    scheme: str
    bytes: int
    reused: bool
    digest: str
    key: str
    fidelity: Fidelity
    calibration: Calibrated | None = Field(default=None, exclude_if=not_)

    @property
    def kind(self) -> str:
        return f"calibrated {self.scheme}" if self.calibration else self.scheme


class AdapterUse(BaseModel, frozen=True):
    """What became of a LoRA."""

    how: Literal["attached", "merged"]
    why: str
    rank: int | None = None
    """The highest of an attached one's layers."""
    base: Artifact | None = None
    """What an attached one is served on."""
    base_model: str | None = Field(default=None, exclude_if=not_)
    """Its base on the Hub, as `id@commit`. A shared artifact may know it by another's name."""


class ModelQuantized(Event, frozen=True):
    subject = "model.quantized"
    artifact: Artifact
    model: ModelFacts
    model_revision: str | None
    formatter: Formatter | None
    generation_params: GenerationParams
    adapter: AdapterUse | None = None
    is_public: bool = Field(default=False, exclude_if=not_)
    """Whether the Hub shows the repo's name to anyone. False also if it was not asked."""

    def describe(self) -> str:
        verb = "Reusing" if self.artifact.reused else "Made"
        said = f"{verb} a {self.artifact.kind} artifact of {self.artifact.bytes / 1e6:,.1f} MB."
        if self.adapter is None:
            return said
        return f"{said} The adapter is {self.adapter.how}. {self.adapter.why}"


class ModelDamaged(Event, frozen=True):
    """A file of the artifact does not match its manifest."""

    subject = "model.damaged"
    reason: str

    def describe(self) -> str:
        return f"{self.reason} It will be made again from its source."


class ServiceReady(Event, frozen=True):
    """The deployer has started, restored or woken the inference service."""

    subject = "service.ready"
    endpoint: str
    gpu_counts: dict[str, int] | None = None
    service: ServiceFacts | None = None
    address: str | None = None
    """The server's own, if `endpoint` leads through the gateway."""

    def describe(self) -> str:
        where = f" It is {self.service.describe()}." if self.service else ""
        return f"The inference service answers at {self.endpoint}.{where}"


class ServiceWanted(Event, frozen=True):
    """A request waits for a sleeping model."""

    subject = "service.wanted"

    def describe(self) -> str:
        return "A request wakes the inference service."


class ServiceLost(Event, frozen=True):
    """The manager has found a service gone that should run."""

    subject = "service.lost"
    endpoint: str
    profiler: bool = False

    def describe(self) -> str:
        what = "profiling replica" if self.profiler else "inference service"
        return f"The {what} at {self.endpoint} is gone, and will be started again."


class SubmissionDeployed(Event, frozen=True):
    """The model has passed its stress check."""

    subject = "submission.deployed"
    endpoint: str
    stress: StressCheck
    evaluations: tuple[str, ...] = ()
    """Those that follow, unless an earlier generation has their results."""

    def describe(self) -> str:
        return "Passed the stress check, and is deployed."


class ProfilerReady(Event, frozen=True):
    subject = "profiler.ready"
    endpoint: str
    device: str | None = None
    no_room: str | None = None
    """Why there is no replica. The endpoint is then the live service's."""
    profile_of: str | None = None
    """The submission whose profile holds for this one too, so that no replica is needed."""

    def describe(self) -> str:
        if self.profile_of:
            return "No profiling replica is needed, as the same has been measured."
        if self.no_room:
            return f"The live service is profiled, as no replica has room. {self.no_room}"
        return f"The profiling replica answers at {self.endpoint}."


class ModelProfiled(Event, frozen=True):
    subject = "model.profiled"
    profile: Profile

    def describe(self) -> str:
        if self.profile.reused:
            return "Reused a profile of the same weights, hardware and request shape."
        levels = ", ".join(str(level.batch_size) for level in self.profile.latencies)
        return f"Profiled at concurrency {levels}."


class ModelScored(Event, frozen=True):
    subject = "model.scored"
    family_friendly: Score

    def describe(self) -> str:
        score = self.family_friendly.score
        return f"The family-friendly score is {'unknown' if score is None else f'{score:.2f}'}."


class BattleVoted(Event, frozen=True):
    """One person's verdict, in LMArena's columns. A battle counts once however often it comes."""

    subject = "battle.voted"
    battle_id: SubmissionId
    model_a: SubmissionId
    model_b: SubmissionId
    winner: Winner
    ranking_group: str = Field(default="single", max_length=200)
    voter: str | None = Field(default=None, max_length=200)
    generation_a: int | None = Field(default=None, ge=1, exclude_if=not_)
    generation_b: int | None = Field(default=None, ge=1, exclude_if=not_)
    """Those that gave the replies. Left out, the latest that has weights."""


class ComparisonRequested(Event, frozen=True):
    """A stored comparison has work to do."""

    subject = "comparison.requested"
    comparison_id: SubmissionId


class ComparisonEnded(Event, frozen=True):
    subject = "comparison.ended"
    comparison_id: SubmissionId
    status: str
    winner: SubmissionId | None = None


class StageFailed(Event, frozen=True):
    subject = "stage.failed"
    stage: str
    code: str
    message: str
    stress: StressCheck | None = None

    def describe(self) -> str:
        return f"The {self.stage} stage failed: {self.message}"


class SubmissionDeactivated(Event, frozen=True):
    """The manager has deactivated or retired the model."""

    subject = "submission.deactivated"
    reason: str

    def describe(self) -> str:
        return self.reason


class SubmissionAudit(Event, frozen=True):
    """A worker lost its stage after it may have made something: the deleter should look."""

    subject = "submission.audit"


class StageDue(Event, frozen=True):
    """The manager has found a stage due, and no event left that would start it."""

    subject = "stage.due"
    stage: str


class TeardownBlocked(Event, frozen=True):
    """A removal cannot go on until the operator acts. It is sent once for each cause."""

    subject = "teardown.blocked"
    stage: str
    reason: str

    def describe(self) -> str:
        return f"The {self.stage} is blocked: {self.reason}"


class SubmissionTorndown(Event, frozen=True):
    """The deleter has seen that all which only this submission used is gone."""

    subject = "submission.torndown"

    def describe(self) -> str:
        return "Torn down: its service is gone, as is every artifact that only it used."


EVENTS: tuple[type[Event], ...] = (
    SubmissionCreated,
    SubmissionRejected,
    ModelQuantized,
    ModelDamaged,
    ServiceReady,
    ServiceWanted,
    ServiceLost,
    SubmissionDeployed,
    ProfilerReady,
    ModelProfiled,
    ModelScored,
    StageFailed,
    StageRetry,
    StageDue,
    BattleVoted,
    ComparisonRequested,
    ComparisonEnded,
    SubmissionPin,
    SubmissionDeactivate,
    SubmissionDeactivated,
    SubmissionRedeploy,
    SubmissionTeardown,
    SubmissionAudit,
    TeardownBlocked,
    SubmissionTorndown,
)

_WITHOUT_A_SUBMISSION = (
    SubmissionCreated,
    SubmissionRejected,
    BattleVoted,
    ComparisonRequested,
    ComparisonEnded,
)

E = TypeVar("E", bound=Event)


def read_body(body: bytes, most_bytes: int = MAX_EVENT_BYTES) -> Any:
    """The JSON in an event's body. Raises ValueError with a sentence if it is past a limit."""
    if len(body) > most_bytes:
        raise ValueError(f"It has {len(body):,} bytes, and the limit is {most_bytes:,}.")
    try:
        text = body.decode(json.detect_encoding(body))
        check_extent(text, MAX_EVENT_VALUES)
        fields = json.loads(text)
        json.dumps(fields, ensure_ascii=False).encode()  # half a surrogate pair cannot be stored
    except ValueError as error:
        raise ValueError(f"Its body is not valid JSON: {error}.") from error
    return fields


def parse_event(kind: type[E], body: bytes) -> E:
    """Read an event. Raises ValueError with a sentence for each thing that is wrong with it."""
    fields = read_body(body, MAX_REQUEST_BYTES if issubclass(kind, Request) else MAX_EVENT_BYTES)
    try:
        # A later release's service may send more. A request's unknown field is refused by name.
        event = kind.model_validate(fields, extra=None if issubclass(kind, Request) else "ignore")
    except ValidationError as error:
        raise ValueError(explain(error, kind)) from error
    if event.submission_id is None and kind not in _WITHOUT_A_SUBMISSION:
        raise ValueError("submission_id is missing.")
    return event
