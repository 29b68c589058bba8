"""People's votes, and a model's standing by them."""

from typing import Literal

from pydantic import AwareDatetime, BaseModel

Winner = Literal["model_a", "model_b", "tie"]
VoteFormat = Literal["jsonl", "csv"]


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


class Rating(BaseModel, frozen=True):
    celo_rating: float
    celo_interval: tuple[float, float]
    num_battles: int
    num_wins: int
    pool: str | None = None
    """Names the models that battles connect this one to. Ratings compare only within a pool."""
    last_vote: int = 0
    """The place, among all counted votes, of the latest that the rating takes in."""
