"""Settings of battles, ratings and retirement."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from modelyard.settings.sections import OnCluster, Section


class ArenaSettings(Section):
    keep_battle_text: bool = False
    """Keep the text that people vote on or give a thumb, to export for training. They are told."""
    rating_prior_points: Annotated[float, Field(ge=10, le=100_000)] = 400.0
    """The standard deviation of the prior on a rating. At 100000 the prior has no visible pull."""
    anchor_model: str | None = None
    """The submission whose rating is fixed. A pool without it has a mean rating of 1000."""
    anchor_rating: Annotated[float, Field(ge=-100_000, le=100_000)] = 1000.0
    """The rating of `anchor_model`."""
    retirement_risk: Annotated[float, Field(ge=0, le=0.5)] = 0.03
    """The most chance that any of a pool's equal models is retired as weaker. 0 retires none so."""
    keep_best: PositiveInt = 1
    """How many of a pool's best serving models are never retired as weaker."""
    fair_battles: Annotated[PositiveInt, OnCluster(500)] = 100
    """How many battles a model gets before it can be retired to make room for another."""
    idle_lifetime_seconds: Annotated[NonNegativeFloat, OnCluster(259_200.0)] = 86_400.0
    """Retire a model with no request for so long, counted while the manager runs. 0 is never."""
    family_friendly_floor: Annotated[float, Field(ge=0, le=1)] | None = None
    """Retire a model whose family-friendly score is under this."""
