"""Held-out losses with paired intervals, where the conversation is the unit of sampling."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from modelyard.arena.scale import Floats
from modelyard.arena.standing import HEADROOM, Estimate, Standing, fewest_prompts, shared_risk

# Of the 5% that is promised, a fifth is kept back for skewed losses.
_RISK = 0.04
# Batching alone moves a loss by about a tenth of this, and not always at random.
_RESOLUTION = 1e-4


class _Gap(NamedTuple):
    size: float
    error: float
    freedom: int

    def margin(self, risk: float) -> float:
        return max(_student(self.freedom, risk) * self.error, _RESOLUTION)

    def shows_at(self, growth: float, risk: float) -> bool:
        """Whether so many times the conversations would likely show it."""
        bar = _student(int(self.freedom * growth), risk) + HEADROOM
        return self.size > max(bar * self.error / math.sqrt(growth), _RESOLUTION)


def loss_standing(
    sums: Mapping[str, Sequence[float]], sizes: Sequence[int], contenders: Collection[str]
) -> Standing:
    """Rank by `sum(sums[candidate]) / sum(sizes)`, the contenders first.

    An interval's margin is that of the gap to the best, and for the best that of the gap to the
    next. A candidate with a loss that is not finite gets no estimate.
    """
    weights = np.asarray(sizes, dtype=np.float64)
    counted = weights > 0
    prompts = int(counted.sum())
    losses = {name: np.asarray(each, dtype=np.float64) for name, each in sums.items()}
    losses = {name: each for name, each in losses.items() if np.isfinite(each).all()}
    if not prompts or not losses:
        return Standing({}, None, (), prompts, None)

    values = {name: math.fsum(each) / sum(sizes) for name, each in losses.items()}
    ranked = sorted(values, key=lambda name: (name not in contenders, values[name], name))
    first, *others = ranked
    best = first if first in contenders else None
    challengers = [name for name in others if name in contenders]
    if prompts == 1:
        # One conversation says nothing of the next, so every interval holds every loss.
        high = 2 * max(*values.values(), _RESOLUTION)
        unknown = {name: Estimate(values[name], 0.0, high) for name in ranked}
        return Standing(unknown, best, tuple(challengers), prompts, None)

    gaps = {
        name: _gap((losses[name] - losses[first])[counted], weights[counted]) for name in others
    }
    gaps[first] = gaps[others[0]] if others else _gap(losses[first][counted], weights[counted])

    def estimate(name: str, risk: float) -> Estimate:
        value, margin = values[name], gaps[name].margin(risk)
        return Estimate(value, max(value - margin, 0.0), value + margin)

    def rivals_at(risk: float) -> tuple[str, ...]:
        return tuple(name for name in challengers if estimate(name, risk).low <= values[first])

    risk = shared_risk(_RISK, len(challengers) + 1, lambda risk: len(rivals_at(risk)))
    rivals = rivals_at(risk)

    def would_tell(more: int) -> bool:
        return all(gaps[name].shows_at(more / prompts, _RISK / 2) for name in rivals)

    enough = fewest_prompts(prompts, would_tell) if rivals else None
    return Standing({name: estimate(name, risk) for name in ranked}, best, rivals, prompts, enough)


def _gap(differences: Floats, sizes: Floats) -> _Gap:
    """A ratio of sums and its jackknife error, which allows for one conversation being huge."""
    size = differences.sum() / sizes.sum()
    squares = ((differences - size * sizes) / (sizes.sum() - sizes)) ** 2
    variance = squares.sum()
    # An error that comes from a few conversations is known only as well as a few would tell it.
    carrying = 1 / ((squares / variance) ** 2).sum() if variance else len(sizes)
    freedom = max(min(round(carrying), len(sizes) - 1), 1)
    return _Gap(float(size), math.sqrt(variance * (1 - 1 / len(sizes))), freedom)


@lru_cache(maxsize=4096)
def _student(freedom: int, tail: float) -> float:
    """The quantile of Student's t, whose arctangent has a power of the cosine as its density."""
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 2001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - 2 * tail, mass / mass[-1], edges[1:]))
