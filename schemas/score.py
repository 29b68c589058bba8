"""How family-friendly a model's replies were judged to be."""

from pydantic import BaseModel


class Score(BaseModel, frozen=True):
    score: float | None = None
    standard_error: float | None = None
