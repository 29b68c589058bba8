"""The record: all that is known about one submission."""

from datetime import date, datetime
from operator import not_
from typing import Any, Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, computed_field

from modelyard.schemas.arena import Rating
from modelyard.schemas.artifact import ModelFacts
from modelyard.schemas.editions import edition_name, fingerprint
from modelyard.schemas.events import AdapterUse, Artifact
from modelyard.schemas.profile import LatencyLevel, Profile
from modelyard.schemas.prompting import Formatter, GenerationParams, Preset
from modelyard.schemas.score import Score
from modelyard.schemas.service import ServiceFacts, ServiceId
from modelyard.schemas.sharing import Shape
from modelyard.schemas.stages import STARTING_STAGES, Stage, StageRun
from modelyard.schemas.stress import StressCheck
from modelyard.schemas.submission import Submission

Status = Literal["pending", "deployed", "failed", "inactive", "torndown"]


class StageError(BaseModel, frozen=True):
    stage: str
    code: str
    message: str


class Outgoing(BaseModel, frozen=True):
    """An event that is committed, and perhaps not yet published."""

    event_id: str
    subject: str
    body: str
    log_line: str


class Ledger(BaseModel, frozen=True):
    """The bookkeeping that makes twice the same as once. It is no part of the public record."""

    admission_key: str
    generation_sequence: int
    """The stream sequence of the request that began this generation."""
    request_sequence: int
    """The stream sequence of the latest deactivation, redeploy or teardown."""
    last_request: tuple[int, str] | None = Field(default=None, exclude_if=not_)
    """The highest of those sequences, with its event's stamp. A power cut can make it another's."""
    refused_sequence: int | None = None
    applied: dict[str, int] = {}
    """The stream sequence of the latest pin, and of the latest retry of each evaluation."""
    events_committed: int = 0
    outbox: tuple[Outgoing, ...] = ()
    claims: tuple[str, ...] = ()
    """The digest of every artifact that the submission may hold."""
    measured_digest: str | None = None
    """The artifact that the profile, the score and `saved` belong to."""
    editions: dict[int, str] = Field(default={}, exclude_if=not_)
    """From its first redeploy on: the fingerprint of each edition, by where that began."""
    was_calibrated: bool = False
    saved: dict[str, dict[str, Any]] = {}
    service: ServiceId | None = None
    """The live service that it uses, or used last. None until there is one, and from 0.1.0."""
    shared_keys: tuple[str, ...] = ()
    """The key of every shared service that it may still be a user of."""
    address: str | None = None
    """Where its service last answered. None if `endpoint` leads straight to it."""
    profiler_run: int = 0
    profiler_device: str | None = None
    profile_of: str | None = None
    """The submission whose profile is to be reused."""
    profiled_as: str | None = None
    """The `profile_key` that the profile was measured under."""
    teardown_reason: str | None = None

    def has_applied(self, sequence: int) -> bool:
        return sequence == self.generation_sequence or sequence in self.applied.values()


class Record(BaseModel, frozen=True):
    """A submission's state and results. What has not been measured is None."""

    format_version: Literal[1] = 1
    submission_id: str
    generation: int = 1
    timestamp: datetime
    status: Status = "pending"
    status_reason: str | None = None
    status_time: datetime
    stages: tuple[StageRun, ...] = ()
    """For each: `name`, `state`, `start`, `seconds`, `attempts`, and why it waits or failed."""
    error: StageError | None = None
    """Its `stage`, `code` and `message`. A failed profile or score leaves the model deployed."""

    submission: Submission
    """As it was submitted. The fields below show what was used."""
    model_revision: str | None = None
    model: ModelFacts | None = None
    formatter: Formatter | None = None
    """None where the model's own chat template is used."""
    generation_params: GenerationParams
    preset: Preset | None = None
    """Which defaults filled those. None for a submission to release 0.1.0."""
    artifact: Artifact | None = None
    """That of the adapter alone, if it is attached."""
    adapter: AdapterUse | None = None
    endpoint: str | None = None
    """A base URL, without `/v1`, that serves the model under the submission's id."""
    service: ServiceFacts | None = None
    """Its `name`, `engine`, `device`, `context`, who it is `shared_with`, and if it is `asleep`."""
    gpu_counts: dict[str, int] | None = None
    device_seconds: float = 0.0
    """Its share of the time for which its services have held a device, in all generations."""
    stress: StressCheck | None = None

    profiler_endpoint: str | None = None
    profile: Profile | None = None
    family_friendly: Score | None = None
    reward_error: str | None = Field(default=None, exclude_if=not_)
    """Why its reward model does not choose among its samples, as of the last try."""
    rating: Rating | None = None
    pinned: bool = False
    is_internal_developer: bool = True
    is_public: bool = Field(default=False, exclude_if=not_)
    """Whether the Hub said that anyone may see `model_repo`. If not, only its owner reads it."""

    ledger: Ledger

    def as_json(self) -> dict[str, Any]:
        """The public record, as `--json` prints it."""
        return self.model_dump(mode="json", exclude={"ledger"})

    def run_of(self, stage: Stage) -> StageRun | None:
        return next((run for run in self.stages if run.name == stage), None)

    def is_due(self, stage: Stage, generation: int | None) -> bool:
        """Whether a worker should be at this stage, for this generation."""
        run = self.run_of(stage)
        return generation == self.generation and run is not None and run.is_open

    @property
    def is_settled(self) -> bool:
        return self.stage is None

    @property
    def is_being_torn_down(self) -> bool:
        return self.is_due("teardown", self.generation)

    @property
    def wants_service(self) -> bool:
        """Whether an inference service of this generation should exist."""
        started = self.status in ("pending", "deployed") and self.run_of("deploy") is not None
        return started and not self.is_being_torn_down

    @property
    def starting_stage(self) -> Stage | None:
        """The stage that is due to bring its service up, if one is."""
        return next((s for s in STARTING_STAGES if self.is_due(s, self.generation)), None)

    @property
    def server_address(self) -> str | None:
        """Where the server that it counts on last answered."""
        return self.endpoint and (self.ledger.address or self.endpoint)

    @property
    def is_asleep(self) -> bool:
        return self.service is not None and self.service.asleep

    @property
    def attached(self) -> Artifact | None:
        """Its adapter, if that is served on a base."""
        return self.artifact if self.adapter and self.adapter.base else None

    @property
    def weights(self) -> Artifact:
        """What its service loads."""
        weights = (self.adapter and self.adapter.base) or self.artifact
        assert weights is not None, "only a quantized model is served"
        return weights

    @property
    def edition(self) -> str | None:
        """The fingerprint of the weights and settings that it has, or had last."""
        digest = self.ledger.measured_digest
        return digest and fingerprint(digest, self.formatter, self.generation_params)

    @property
    def rated_as(self) -> str:
        """The name under which its rating and its thumbs are counted."""
        return edition_name(self.submission_id, self.ledger.editions, self.generation)

    @property
    def has_untraced_editions(self) -> bool:
        """Release 0.1.0 noted none at a redeploy."""
        return self.generation > 1 and 1 not in self.ledger.editions

    def holds(self, digest: str) -> bool:
        """Whether that is its finished artifact, or its base's."""
        return self.artifact is not None and digest in (self.artifact.digest, self.weights.digest)

    @property
    def needs(self) -> Shape:
        tokens = self.max_input_tokens + self.max_output_tokens
        return Shape.needed(self.weights.key, tokens, self.adapter.rank if self.adapter else None)

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its reply."""
        return (self.service and self.service.context) or self.needs.context

    def served_as(self, service: ServiceId) -> str:
        """The name by which its service knows its weights, and no others."""
        return self.attached.key if self.attached else service.key

    @property
    def profile_key(self) -> str | None:
        """All that a profile depends on: weights, hardware and the shape of a request."""
        if self.artifact is None or self.service is None:
            return None
        hardware = self.service.engine, sorted((self.gpu_counts or {}).items())
        request = self.max_input_tokens, self.max_output_tokens, self.best_of
        return repr((self.artifact.digest, hardware, request))

    @property
    def wants_profiler(self) -> bool:
        return any(self.is_due(stage, self.generation) for stage in ("deploy_profiler", "profile"))

    @property
    def profiles_live(self) -> bool:
        """Whether the profile measures the live service, for want of room for a replica."""
        return self.endpoint is not None and self.profiler_endpoint == self.endpoint

    @property
    def waits_for_capacity(self) -> bool:
        run = self.run_of("deploy")
        return run is not None and run.is_open and run.code == "no_capacity"

    @property
    def waits_for_room(self) -> bool:
        """For a slot or for memory, to start or to wake."""
        run = self.run_of(stage) if (stage := self.starting_stage) else None
        return run is not None and run.code in ("no_capacity", "no_memory")

    @property
    def is_serving(self) -> bool:
        """Whether it can be chatted with right now."""
        return self.status == "deployed" and self.endpoint is not None and self.wants_service

    @property
    def why_not_serving(self) -> str:
        if self.is_being_torn_down:
            return f"{self.submission_id} is being torn down."
        if self.starting_stage == "restore":
            return f"{self.submission_id} lost its service, and is being restored. Try again soon."
        if self.status in ("pending", "deployed"):
            return f"{self.submission_id} is at its {self.stage} stage. Try again after that."
        return f"{self.submission_id} is {self.status}. Redeploy it first."

    @computed_field
    @property
    def stage(self) -> Stage | None:
        """The first stage that has work left."""
        return next((run.name for run in self.stages if run.is_open), None)

    @computed_field
    @property
    def step(self) -> int | None:
        return self.submission.training.step if self.submission.training else None

    @computed_field
    @property
    def eval_loss(self) -> float | None:
        return self.submission.training.eval_loss if self.submission.training else None

    @computed_field
    @property
    def flags(self) -> tuple[str, ...]:
        """What the stress check found wrong with its replies."""
        return self.stress.flags if self.stress else ()

    # Chaiverse's remaining fields, all derived.

    @computed_field
    @property
    def model_repo(self) -> str:
        return self.submission.source[0]

    @computed_field
    @property
    def language_model(self) -> str:
        return self.model_repo

    @computed_field
    @property
    def model_group(self) -> str:
        return self.model_repo[:24]

    @computed_field
    @property
    def model_name(self) -> str:
        return self.submission.model_name or self.submission_id

    @computed_field
    @property
    def display_name(self) -> str:
        return self.model_name

    @computed_field
    @property
    def developer_uid(self) -> str | None:
        return self.submission.developer_uid

    @computed_field
    @property
    def ranking_group(self) -> str:
        return self.submission.ranking_group

    @computed_field
    @property
    def submission_type(self) -> str:
        return "basic"

    @computed_field
    @property
    def reward_repo(self) -> str | None:
        return self.submission.reward_repo

    @computed_field
    @property
    def model_architecture(self) -> str | None:
        return self.model.architecture if self.model else None

    @computed_field
    @property
    def model_num_parameters(self) -> int | None:
        return self.model.num_parameters if self.model else None

    @computed_field
    @property
    def model_size(self) -> str | None:
        return f"{round(self.model.num_parameters / 1e9)}B" if self.model else None

    @computed_field
    @property
    def best_of(self) -> int:
        return self.generation_params.best_of

    @computed_field
    @property
    def max_input_tokens(self) -> int:
        return self.generation_params.max_input_tokens

    @computed_field
    @property
    def max_output_tokens(self) -> int:
        return self.generation_params.max_output_tokens

    @computed_field
    @property
    def us_pacific_date(self) -> date:
        return self.timestamp.astimezone(ZoneInfo("America/Los_Angeles")).date()

    @computed_field
    @property
    def win_ratio(self) -> float | None:
        return (self.num_wins or 0) / self.num_battles if self.num_battles else None

    @computed_field
    @property
    def latencies(self) -> list[LatencyLevel] | None:
        return self.profile.latencies if self.profile else None

    @computed_field
    @property
    def throughput_3p7s(self) -> float | None:
        return self.profile.throughput_3p7s if self.profile else None

    @computed_field
    @property
    def family_friendly_score(self) -> float | None:
        return self.family_friendly.score if self.family_friendly else None

    @computed_field
    @property
    def family_friendly_standard_error(self) -> float | None:
        return self.family_friendly.standard_error if self.family_friendly else None

    @computed_field
    @property
    def celo_rating(self) -> float | None:
        return self.rating.celo_rating if self.rating else None

    @computed_field
    @property
    def celo_interval(self) -> tuple[float, float] | None:
        return self.rating.celo_interval if self.rating else None

    @computed_field
    @property
    def num_battles(self) -> int | None:
        return self.rating.num_battles if self.rating else None

    @computed_field
    @property
    def num_wins(self) -> int | None:
        return self.rating.num_wins if self.rating else None
