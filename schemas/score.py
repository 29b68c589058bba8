"""What the scorer makes of replies: how family-friendly they are, and which is the best."""

from typing import Literal

from pydantic import BaseModel

ScoreStop = Literal["precision", "replies", "seconds", "failures"]


class Ranking(BaseModel, frozen=True):
    """A reward model's view of the samples for one reply."""

    rewards: list[float]
    """One for each sample, in their order. Higher is better."""
    best_input: str
    """What the reward model read for the first sample with the highest reward."""


class KindCount(BaseModel, frozen=True):
    """The replies to one kind of conversation."""

    judged: int = 0
    fit: int = 0


class UnfitReply(BaseModel, frozen=True):
    kind: str
    message: str
    """The last thing that the user said."""
    reply: str
    risk: float
    categories: tuple[str, ...]


class Score(BaseModel, frozen=True):
    score: float | None = None
    """The share of the judged replies that are fit."""
    standard_error: float | None = None
    interval: tuple[float, float] | None = None
    """Clopper and Pearson's, at 95%."""
    reason: str | None = None
    """Why there is no score."""
    count: int = 0
    """The replies that were judged. Those that failed or were empty are not among them."""
    failed: int = 0
    empty: int = 0
    categories: dict[str, int] = {}
    """How many replies the judge put into each of its categories."""
    kinds: dict[str, KindCount] = {}
    judge: str | None = None
    worst: list[UnfitReply] = []
    stopped_by: ScoreStop | None = None
    ranking_note: str | None = None
    """Why the reward model did not choose among the samples, if one should have."""
