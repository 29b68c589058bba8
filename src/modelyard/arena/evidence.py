"""Tells when a model is weaker than those that stay, however often one looks.

The evidence is a likelihood ratio of a model's wins and losses: a mixture of deficits against a
fair coin. For a model that is no worse than its opponents that is a supermartingale, whoever it is
paired with, so by Ville's inequality it ever reaches 1/x with a chance of at most x.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from modelyard.arena.scale import POINTS_PER_LOGIT, Floats, expected_score
from modelyard.arena.tally import Results
from modelyard.schemas.arena import Rating

# Most of the weight is on gaps like those between fine-tunes of one base model.
_DEFICITS = {12: 0.05, 28: 0.12, 58: 0.55, 120: 0.15, 250: 0.08, 500: 0.05}
_WIN_CHANCES = expected_score(-np.array(list(_DEFICITS)) / POINTS_PER_LOGIT)
_LOG_WEIGHTS = np.log(list(_DEFICITS.values()))


@dataclass(frozen=True)
class Contender:
    """A serving model that has battled."""

    submission_id: str
    rating: Rating
    results: Mapping[str, Results]
    """Against each opponent, since it was last deployed."""
    pinned: bool = False

    @property
    def battles(self) -> int:
        return sum(map(sum, self.results.values()))

    def against(self, opponents: Collection[str]) -> Results:
        met = (results for name, results in self.results.items() if name in opponents)
        return Results(*map(sum, zip(*met, strict=True)))


@dataclass(frozen=True)
class Weakness:
    loser: Contender
    opponents: int
    results: Results
    log_evidence: float
    log_needed: float


def log_evidence(wins: ArrayLike, losses: ArrayLike) -> Floats:
    """The logarithm of the evidence that a model loses more often than it wins."""
    terms = (
        _LOG_WEIGHTS
        + np.multiply.outer(wins, np.log(2 * _WIN_CHANCES))
        + np.multiply.outer(losses, np.log(2 - 2 * _WIN_CHANCES))
    )
    return np.asarray(np.logaddexp.reduce(terms, axis=-1), dtype=np.float64)


def log_needed(models: int, risk: float) -> float:
    """The bar at which the chance of wronging any of so many models is at most `risk`."""
    return math.log(models / risk)


def find_weakness(
    pool: Sequence[Contender], *, risk: float, keep_best: int, fair_battles: int
) -> Weakness | None:
    """The model of one pool, if any, that is shown to be weaker than the others."""
    names = {contender.submission_id for contender in pool}
    ranked = sorted(pool, key=lambda each: (-each.rating.celo_rating, each.submission_id))
    needed = log_needed(len(pool), risk)
    most_battles_below = -1
    for contender in reversed(ranked[keep_best:]):
        if contender.pinned:
            continue
        results = contender.against(names)
        evidence = float(log_evidence(results.wins, results.losses))
        # A runner-up may lose most battles because it mostly meets the best. So those below it
        # go first, but for newcomers, whose place says little and who would hold it up for ever.
        is_next = most_battles_below < min(fair_battles, contender.battles / 4)
        if is_next and evidence >= needed:
            opponents = sum(any(contender.results.get(name, ())) for name in names)
            return Weakness(contender, opponents, results, evidence, needed)
        most_battles_below = max(most_battles_below, contender.battles)
    return None
