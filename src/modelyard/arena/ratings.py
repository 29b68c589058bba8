"""Ratings with 95% intervals on the Elo scale, for each pool of models that battles connect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from modelyard.arena.bradley_terry import Pool
from modelyard.arena.scale import (
    CENTRE,
    POINTS_PER_LOGIT,
    PRIOR_POINTS,
    RANKED_FROM_BATTLES,
    Floats,
    Integers,
)
from modelyard.arena.tally import Tally
from modelyard.schemas.arena import Rating, Steady

_Z_95 = 1.959964


@dataclass(frozen=True)
class Method:
    prior_points: float = PRIOR_POINTS
    anchor: str | None = None
    anchor_rating: float = CENTRE
    """The anchor's rating. A pool without the anchor has a mean of CENTRE."""


@dataclass(frozen=True, eq=False)
class Ratings(Mapping[str, Rating]):
    """Kept as arrays in the order of a tally's models: a Rating for each would take over 1 kB."""

    numbers: Mapping[str, int]
    points: Floats
    """The rating, and the two ends of its interval; then the same for the steady rating."""
    battles: Integers
    wins: Integers
    pools: list[str]

    def __getitem__(self, name: str) -> Rating:
        number = self.numbers[name]
        rating, low, high, steady, *ends = self.points[number].tolist()
        differs = [steady, *ends] != [rating, low, high]
        return Rating(
            celo_rating=rating,
            celo_interval=(low, high),
            num_battles=self.battles.item(number),
            num_wins=self.wins.item(number),
            pool=self.pools[number],
            steady=Steady(rating=steady, interval=tuple(ends)) if differs else None,
        )

    def __contains__(self, name: object) -> bool:
        return name in self.numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def battles_of(self, name: str) -> int:
        return self.battles.item(self.numbers[name])


def rate(tally: Tally, method: Method, previous: Ratings | None = None) -> Ratings:
    """Every model's rating. `previous`, from a tally that this one grew from, only saves time."""
    names, first, second = list(tally.models), tally.first, tally.second
    totals = tally.counts.sum(axis=1)

    def by_model(of_first: Integers, of_second: Integers) -> Integers:
        sums = np.bincount(first, of_first, len(names)) + np.bincount(second, of_second, len(names))
        return sums.astype(np.int64)

    battles, wins = by_model(totals, totals), by_model(tally.counts[:, 0], tally.counts[:, 1])
    points, rated_battles = np.full((len(names), 6), np.nan), np.zeros_like(battles)
    if previous:
        points[: len(previous)], rated_battles[: len(previous)] = previous.points, previous.battles
    prior = (POINTS_PER_LOGIT / method.prior_points) ** 2
    anchor = -1 if method.anchor is None else tally.models.get(method.anchor, -1)
    eldest, place = np.empty_like(battles), np.empty_like(battles)
    for members, rows in _pools(len(names), first, second):
        eldest[members], place[members] = members[0], np.arange(len(members))
        if (battles[members] != rated_battles[members]).any():
            pairs = place[first[rows]], place[second[rows]]
            pool = Pool(len(members), *pairs, tally.counts[rows], prior)
            own_anchor = int(place[anchor]) if anchor in members else None
            earlier = points[members, 0]
            points[members] = _fit(
                pool, earlier, battles[members], own_anchor, method.anchor_rating
            )
    return Ratings(tally.models, points, battles, wins, [names[each] for each in eldest])


def _fit(
    pool: Pool, earlier: Floats, battles: Integers, anchor: int | None, anchor_rating: float
) -> Floats:
    """Rows for `Ratings.points`. `earlier` has NaN for a model that had no rating."""
    known = ~np.isnan(earlier)
    start = np.where(known, earlier, earlier[known].mean() if known.any() else 0)
    strengths = pool.strengths(start / POINTS_PER_LOGIT)

    def measured(weights: Floats) -> Floats:
        shares, points = weights / weights.sum(), POINTS_PER_LOGIT * strengths
        margins = _Z_95 * POINTS_PER_LOGIT * np.sqrt(pool.variances(strengths, anchor, shares))
        points += CENTRE - shares @ points if anchor is None else anchor_rating - points[anchor]
        return np.stack([points, points - margins, points + margins], axis=1).round(2)

    # A newcomer's say in the mean grows by degrees, so that nothing jumps when it is first ranked.
    say = np.minimum(battles / RANKED_FROM_BATTLES, 1) ** 2
    plain = measured(np.ones(pool.size))
    return np.hstack([plain, plain if anchor is not None or np.ptp(say) == 0 else measured(say)])


def _pools(size: int, first: Integers, second: Integers) -> Iterator[tuple[Integers, Integers]]:
    """The models and the pairs of each connected part."""
    root = np.arange(size)
    while (apart := root[first] != root[second]).any():
        a, b = root[first[apart]], root[second[apart]]
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        while (root != root[root]).any():
            root = root[root]
    return zip(_grouped(root), _grouped(root[first]), strict=True)


def _grouped(labels: Integers) -> list[Integers]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(labels) else []
