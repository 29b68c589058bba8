"""Ratings with 95% intervals on the Elo scale, for each pool of models that battles connect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from modelyard.arena.bradley_terry import Pool
from modelyard.arena.scale import CENTRE, POINTS_PER_LOGIT, PRIOR_POINTS, Integers
from modelyard.arena.tally import Tally
from modelyard.schemas.arena import Rating

_Z_95 = 1.959964


@dataclass(frozen=True)
class Method:
    prior_points: float = PRIOR_POINTS
    anchor: str | None = None
    anchor_rating: float = CENTRE
    """The anchor's rating. A pool without the anchor has a mean of CENTRE."""


def rate(
    tally: Tally, method: Method, previous: Mapping[str, Rating] | None = None
) -> dict[str, Rating]:
    """Every model's rating. `previous`, from an earlier tally, only saves time."""
    previous = previous or {}
    names, first, second = list(tally.models), tally.first, tally.second
    totals = tally.counts.sum(axis=1)

    def by_model(of_first: Integers, of_second: Integers) -> list[int]:
        sums = np.bincount(first, of_first, len(names)) + np.bincount(second, of_second, len(names))
        return [int(each) for each in sums]

    battles, wins = by_model(totals, totals), by_model(tally.counts[:, 0], tally.counts[:, 1])
    ratings: dict[str, Rating] = {}
    for members, rows in _pools(len(names), first, second):
        own = {names[member]: member for member in members.tolist()}
        known = {name: previous[name] for name in own if name in previous}
        if sum(r.num_battles for r in known.values()) == sum(battles[i] for i in own.values()):
            ratings |= known
            continue
        place = np.empty(len(names), dtype=np.int64)
        place[members] = np.arange(len(members))
        prior = (POINTS_PER_LOGIT / method.prior_points) ** 2
        pool = Pool(len(own), place[first[rows]], place[second[rows]], tally.counts[rows], prior)
        usual = np.mean([rating.celo_rating for rating in known.values()] or [0])
        start = np.array([known[name].celo_rating if name in known else usual for name in own])
        anchor = int(place[own[method.anchor]]) if method.anchor in own else None
        strengths = pool.strengths(start / POINTS_PER_LOGIT)
        margins = _Z_95 * POINTS_PER_LOGIT * np.sqrt(pool.variances(strengths, anchor))
        points = POINTS_PER_LOGIT * strengths
        points += CENTRE if anchor is None else method.anchor_rating - points[anchor]
        figures = np.stack([points, points - margins, points + margins], axis=1).round(2).tolist()
        for (name, member), (rating, low, high) in zip(own.items(), figures, strict=True):
            ratings[name] = Rating(
                celo_rating=rating,
                celo_interval=(low, high),
                num_battles=battles[member],
                num_wins=wins[member],
                pool=names[members[0]],
            )
    return ratings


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
