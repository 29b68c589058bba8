"""Chooses the two models of a battle."""

from collections.abc import Sequence
from random import Random

import numpy as np

from modelyard.arena.scale import POINTS_PER_LOGIT, PRIOR_POINTS, Floats, expected_score
from modelyard.errors import PermanentError
from modelyard.schemas.arena import Rating
from modelyard.schemas.record import Record

_EVEN_SHARE = 0.25
"""Of all battles, spread evenly, so that a newcomer that gets no votes starves nobody."""
_UNKNOWN = (PRIOR_POINTS / POINTS_PER_LOGIT) ** 2
_PRECISION_PER_BATTLE = 0.25


def choose_pair(records: Sequence[Record], random: Random) -> tuple[Record, Record]:
    """Sides A and B of the next battle, from the serving models of one ranking group."""
    if len(records) < 2:
        raise PermanentError(
            "too_few_models", "A battle needs two deployed models in one ranking group."
        )
    cumulative = pair_chances([record.rating for record in records]).cumsum()
    drawn = np.searchsorted(cumulative, random.random() * cumulative[-1], side="right")
    a, b = divmod(int(drawn), len(records))
    return records[a], records[b]


def pair_chances(ratings: Sequence[Rating | None]) -> Floats:
    """The chance of each (side A, side B), which is the same with the sides swapped.

    It follows what a vote is expected to teach about the gap between the two: much where that
    gap is little known and the outcome is open.
    """
    count = len(ratings)
    strength = np.array([r.celo_rating if r else 0 for r in ratings]) / POINTS_PER_LOGIT
    battles = np.array([r.num_battles if r else 0 for r in ratings])
    names: dict[str | None, int] = {}
    pool = np.array(
        [names.setdefault(r.pool, i) if r else i for i, r in enumerate(ratings)], dtype=np.int64
    )
    connected = pool[:, None] == pool
    variance = 1 / (1 / _UNKNOWN + _PRECISION_PER_BATTLE * battles)
    doubt = np.where(connected, variance[:, None] + variance, 2 * _UNKNOWN)
    lead = np.where(connected, strength[:, None] - strength, 0)
    score = expected_score(lead / np.sqrt(1 + np.pi * doubt / 8))  # a doubtful lead counts less
    others = 1 - np.eye(count)
    lesson = others * np.log1p(np.maximum(score * (1 - score), 1e-9) * doubt)
    chances: Floats = (1 - _EVEN_SHARE) * lesson / lesson.sum()
    return chances + _EVEN_SHARE * others / (count * (count - 1))
