"""A model's standing by people's votes."""

from typing import Literal

from pydantic import BaseModel

Winner = Literal["model_a", "model_b", "tie"]


class Rating(BaseModel, frozen=True):
    celo_rating: float
    celo_interval: tuple[float, float]
    num_battles: int
    num_wins: int
