"""Seeded battles between models whose true ratings are known."""

from collections import Counter

import numpy as np

from modelyard.arena.ratings import Method, rate
from modelyard.arena.scale import CENTRE, POINTS_PER_LOGIT, Floats, Integers, expected_score
from modelyard.arena.tally import Battle, Tally

WINNERS = ("model_a", "model_b", "tie")


def name(model: int) -> str:
    return f"model-{model}"


def outcomes(
    random: np.random.Generator, lead: Floats, ties: float, *, by_wins: bool = False
) -> Integers:
    """Places in WINNERS, for battles in which side A is `lead` points ahead.

    The lead sets A's expected score, a tie being a half. With `by_wins` it sets A's share of the
    decisive battles instead, which makes the same lead harder to see.
    """
    score = expected_score(lead / POINTS_PER_LOGIT)
    if by_wins:
        tie, win = np.full_like(score, ties), score * (1 - ties)
    else:
        tie = np.minimum(ties, 2 * np.minimum(score, 1 - score))
        win = score - tie / 2
    draw = random.random(len(lead))
    return np.where(draw < win, 0, np.where(draw < win + tie, 2, 1))


def random_battles(
    random: np.random.Generator, truth: Floats, count: int, ties: float
) -> tuple[Integers, Integers, Integers]:
    a = random.integers(len(truth), size=count)
    b = (a + random.integers(1, len(truth), size=count)) % len(truth)
    return a, b, outcomes(random, truth[a] - truth[b], ties)


def counted(a: Integers, b: Integers, winners: Integers) -> dict[Battle, int]:
    counts = Counter(zip(a.tolist(), b.tolist(), winners.tolist(), strict=True))
    return {(name(a), name(b), WINNERS[winner]): n for (a, b, winner), n in counts.items()}


def long_history(random: np.random.Generator, models: int, battles: int) -> Tally:
    """An arena in which each model met only the 15 before and the 15 after it."""
    truth = random.normal(0, 80, models)
    a = np.sort(random.integers(models - 15, size=battles))
    b = a + random.integers(1, 16, size=battles)
    return Tally().with_battles(counted(a, b, outcomes(random, truth[a] - truth[b], 0.3)))


def coverage(
    runs: int, *, ties: float, models: int = 10, battles: int = 2000, anchored: bool = False
) -> float:
    """The share of intervals that hold the true rating."""
    random, hits = np.random.default_rng(0), []
    for _ in range(runs):
        truth = random.normal(0, 80, models)
        truth += CENTRE - (truth[0] if anchored else truth.mean())
        tally = Tally().with_battles(counted(*random_battles(random, truth, battles, ties)))
        ratings = rate(tally, Method(anchor=name(0) if anchored else None))
        for model in range(anchored, models):
            low, high = ratings[name(model)].celo_interval
            hits.append(low <= truth[model] <= high)
    return float(np.mean(hits))
