"""People's votes, and a model's standing by them."""

from datetime import UTC, datetime
from operator import not_
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, Field

Winner = Literal["model_a", "model_b", "tie"]
VoteFormat = Literal["jsonl", "csv", "dpo", "kto"]

NOTE = "# "
"""Opens a line of a `dpo` or `kto` export that is no row, but says what was left out."""
MOST_TEXT_BYTES = 256 * 1024


class Vote(BaseModel, frozen=True):
    """A vote that counts, in LMArena's columns."""

    format_version: Literal[1] = 1
    battle_id: str
    model_a: str
    model_b: str
    winner: Winner
    ranking_group: str
    voter: str | None = None
    time: AwareDatetime
    generation_a: int = 1
    generation_b: int = 1


class BattleText(BaseModel, frozen=True):
    prompt: list[dict[str, Any]]
    """OpenAI's messages, with text as `content`."""
    reply_a: str
    reply_b: str

    @property
    def can_be_kept(self) -> bool:
        return len(self.model_dump_json().encode()) <= MOST_TEXT_BYTES


class Preference(BattleText, frozen=True):
    """A person's vote, with the text that they saw. A model's verdict is never one."""

    format_version: Literal[1] = 1
    winner: Winner
    model_a: str
    model_b: str
    voter: str | None = None
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))


class Steady(BaseModel, frozen=True):
    """A rating from the mean of the pool's established models, which a newcomer hardly moves."""

    rating: float
    interval: tuple[float, float]


class Rating(BaseModel, frozen=True):
    celo_rating: float
    celo_interval: tuple[float, float]
    num_battles: int
    num_wins: int
    pool: str | None = None
    """Names the models that battles connect this one to. Ratings compare only within a pool."""
    last_vote: int = 0
    """The place, among all counted votes, of the latest that the rating takes in."""
    steady: Steady | None = Field(default=None, exclude_if=not_)
    """None where it is the same as `celo_rating` and `celo_interval`."""

    @property
    def shown(self) -> Steady:
        return self.steady or Steady(rating=self.celo_rating, interval=self.celo_interval)
