"""A comparison: what is asked, how far it is, and its answer."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, StringConstraints, model_validator

from modelyard.schemas.examples import MOST_EXAMPLES, Example
from modelyard.schemas.ids import SubmissionId
from modelyard.schemas.source import parse_model

MOST_CANDIDATES = 128

Interval = tuple[float, float]
Choice = Literal["first", "second", "tie"]
_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1024)]


class JudgeChoice(BaseModel, frozen=True, extra="forbid"):
    name: _Name = Field(description="An OpenAI-compatible URL, a reward model, or `me`.")
    model: _Name | None = Field(None, description="At that URL. Left out, the only one it lists.")
    rubric: Annotated[str, StringConstraints(min_length=1, max_length=16_384)] | None = Field(
        None, description="What makes a reply better, for a judge at a URL."
    )
    budget: int = Field(2000, ge=2, description="The most calls, or for `me` the most votes.")

    @property
    def kind(self) -> Literal["chat", "reward", "me"]:
        if self.name.lower() == "me":
            return "me"
        return "chat" if self.name.lower().startswith(("http://", "https://")) else "reward"

    @model_validator(mode="after")
    def _can_be_asked(self) -> Self:
        if self.kind != "chat" and (self.model or self.rubric):
            raise ValueError("Only a judge at a URL takes a model or a rubric")
        if self.kind == "chat" and ("@" in urlsplit(self.name).netloc):
            raise ValueError("Its URL holds a password, which would be kept. Use JUDGE_API_KEY")
        if self.kind == "reward":
            parse_model(self.name)
        return self


class Question(BaseModel, frozen=True, extra="forbid"):
    examples: list[Example] = Field(
        [], max_length=MOST_EXAMPLES, description="Left out, the built-in prompts."
    )
    data_name: _Name | None = None
    judge: JudgeChoice | None = None
    notes: list[_Name] = Field([], max_length=20, description="What was left out of the data.")


class ComparisonRequest(Question, frozen=True):
    submission_ids: list[SubmissionId] = Field(min_length=1, max_length=MOST_CANDIDATES)


class Row(BaseModel, frozen=True):
    """One candidate. What has not been measured is None, and intervals are at 95%."""

    submission_id: str
    model_repo: str
    label: str
    """The shortest name that tells it from the others, such as `checkpoint-300`."""
    run: str | None = None
    step: int | None = None
    eval_loss: float | None = None
    """The trainer's own."""
    loss: float | None = None
    loss_interval: Interval | None = None
    """Paired: a candidate whose interval leaves out the best loss is worse than the best."""
    win_rate: float | None = None
    win_interval: Interval | None = None
    flags: tuple[str, ...] = ()
    error: str | None = None
    """Why it could not be measured."""


class Judging(BaseModel, frozen=True):
    """What the judge was asked, and how far it can be trusted."""

    name: str
    labelled_by: Literal["model", "person"]
    pairs: int = 0
    """With a verdict."""
    calls: int = 0
    """Made for this comparison. The budget bounds them."""
    cached: int = 0
    """Answers that an earlier comparison had paid for."""
    rate_limited: int = 0
    timeouts: int = 0
    errors: int = 0
    unparsable: int = 0
    steering: int = 0
    """Replies that addressed the judge. They lose without a call."""
    self_agreement: float | None = None
    """The share of pairs on which both orders gave the same verdict."""
    own_votes: int = 0
    """Pairs that the user has voted on too."""
    own_agreement: float | None = None
    length_bias: float | None = None
    """What a reply that is twice as long gains in win rate. It has been taken out."""

    def with_own_vote(self, own: float, judged: float) -> Self:
        """Both are the same reply's share of the win."""
        agrees = (own > 0.5, own < 0.5) == (judged > 0.5, judged < 0.5)
        share = ((self.own_agreement or 0) * self.own_votes + agrees) / (self.own_votes + 1)
        return self.model_copy(update={"own_votes": self.own_votes + 1, "own_agreement": share})


class Step(BaseModel, frozen=True):
    doing: str
    done: int
    total: int


class Comparison(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    comparison_id: str
    timestamp: datetime
    developer_uid: str | None = None
    """None for the operator's."""
    status: Literal["queued", "running", "voting", "done", "failed", "cancelled"] = "queued"
    """While it is `voting`, it waits for its owner's votes."""
    progress: Step | None = None
    error: str | None = None

    data_id: str
    data_name: str
    examples: int
    judge: JudgeChoice | None = None

    rows: tuple[Row, ...]
    """The best first, once there is a verdict."""
    verdict: str | None = None
    winner: str | None = None
    """Its id. None where the best cannot be told from another, or all are flagged."""
    loss_unit: Literal["nats per token", "bits per byte"] | None = None
    judging: Judging | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_over(self) -> bool:
        return self.status in ("done", "failed", "cancelled")


class Written(BaseModel, frozen=True):
    """One candidate's reply."""

    format_version: Literal[1] = 1
    text: str
    flags: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Such as what was cut from its prompt."""
    refusal: str | None = None
    """Why the model's template could make no prompt of the example."""
    is_makeshift: bool = False
    """Its reward model was away, so the next comparison asks again."""


class Sample(BaseModel, frozen=True):
    """The candidates' replies to one example, by submission id."""

    line: int
    messages: list[dict[str, Any]]
    reference: str | None
    replies: dict[str, Written]


class Report(BaseModel, frozen=True):
    comparison: Comparison
    samples: list[Sample]
    """The most different first."""


class Ballot(BaseModel, frozen=True):
    """Two replies for the owner to choose between, with no word of who wrote them."""

    ballot_id: str
    messages: list[dict[str, Any]]
    first: str
    second: str


class NextBallot(BaseModel, frozen=True):
    ballot: Ballot | None
    """None while the comparison is at work, and once there is nothing left to ask."""
    votes: int
    """Given so far."""
    keeps_text: bool = False
    """The operator keeps the text of what is voted on, to export as preferences."""
