"""The Bradley-Terry fit of one connected pool, in logits. A tie is half a win for each side."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from modelyard.arena.scale import Floats, Integers, expected_score

MOST_BLOCKS = 500
"""The side of the largest dense matrix. In a larger pool, neighbours by age share a row of it."""

_MOST_STEPS = 200
_CLOSE_ENOUGH = 1e-4  # logits; the error after a Newton step is a small part of that step
_POOL_DOUBT = 1.0
_PAIR_DOUBT = 2.5
"""How much a pool's tie rate is drawn to none, and a pair's to its pool's: 4 and 10 battles."""


@dataclass(frozen=True)
class Pool:
    """Models 0 to `size` - 1, and a row of `counts` for each pair that has met, as in a Tally."""

    size: int
    first: Integers
    second: Integers
    counts: Integers
    prior: float
    """The precision of a normal prior on each strength."""

    def strengths(self, start: Floats) -> Floats:
        """The most probable strengths, whose mean is 0, by Newton's method from `start`."""
        strengths: Floats = start - start.mean()
        loss = self._loss(strengths)
        for _ in range(_MOST_STEPS):
            expected = self._expected(strengths)
            surplus = self._points - self._battles * expected
            slope = self._sums(surplus, -surplus) - self.prior * strengths
            step = self._solve(self._battles * expected * (1 - expected), slope)
            while np.abs(step).max() > _CLOSE_ENOUGH:
                if (lower := self._loss(strengths + step)) < loss:
                    break
                step /= 2
            else:
                return strengths + step
            strengths, loss = strengths + step, lower
        return strengths

    def variances(self, strengths: Floats, anchor: int | None, shares: Floats) -> Floats:
        """The sandwich estimate, less the anchor's strength or else the mean by `shares`."""
        expected = self._expected(strengths)
        curvature = self._battles * expected * (1 - expected)
        noise = curvature * self._dispersion(curvature)
        inverse = self._coarse_inverse(curvature)
        if anchor is None:
            contrasts = inverse - np.bincount(self._blocks, shares) @ inverse
        else:
            contrasts = inverse - inverse[self._blocks[anchor]]
        shared = (contrasts @ self._coarse(noise) * contrasts).sum(axis=1)
        # What a model varies about its block, which is nothing if it has one to itself.
        spread, stiffness = self._diagonal(noise), self._diagonal(curvature)
        of_block = np.bincount(self._blocks, spread) / np.bincount(self._blocks, stiffness) ** 2
        alone = spread / stiffness**2
        own = np.maximum(alone - of_block[self._blocks], 0)
        variances: Floats = np.maximum(shared[self._blocks], 0) + own
        if anchor is not None:
            beside = self._blocks == self._blocks[anchor]
            variances = np.where(beside, alone + alone[anchor], variances + own[anchor])
            variances[anchor] = 0
        return variances

    @cached_property
    def _battles(self) -> Floats:
        return np.asarray(self.counts.sum(axis=1), dtype=np.float64)

    @cached_property
    def _points(self) -> Floats:
        return self.counts[:, 0] + self.counts[:, 2] / 2

    @cached_property
    def _blocks(self) -> Integers:
        return np.arange(self.size) * min(self.size, MOST_BLOCKS) // self.size

    @cached_property
    def _block_sizes(self) -> Integers:
        return np.bincount(self._blocks)

    def _expected(self, strengths: Floats) -> Floats:
        return expected_score(strengths[self.first] - strengths[self.second])

    def _loss(self, strengths: Floats) -> float:
        lead = strengths[self.first] - strengths[self.second]
        surprise = self._battles * np.logaddexp(0, lead) - self._points * lead
        return float(surprise.sum() + self.prior * (strengths**2).sum() / 2)

    def _dispersion(self, curvature: Floats) -> Floats:
        """The share of a battle's variance, p(1 - p), that is left when a tie takes 1/4 off it."""
        left = curvature - self.counts[:, 2] / 4
        usual = (max(left.sum(), 0) + _POOL_DOUBT) / (curvature.sum() + _POOL_DOUBT)
        dispersion: Floats = (left + _PAIR_DOUBT * usual) / (curvature + _PAIR_DOUBT)
        least = min(usual, 1 / (1 + curvature.max()))  # so that a run of ties is no certainty
        return dispersion.clip(min=float(least))

    def _sums(self, to_first: Floats, to_second: Floats) -> Floats:
        sums = np.bincount(self.first, to_first, self.size)
        return np.asarray(sums + np.bincount(self.second, to_second, self.size), dtype=np.float64)

    def _diagonal(self, weights: Floats) -> Floats:
        return self._sums(weights, weights) + self.prior

    def _coarse(self, weights: Floats) -> Floats:
        """The prior plus the Laplacian of the pairs, between blocks."""
        side = len(self._block_sizes)
        cells = self._blocks[self.first] * side + self._blocks[self.second]
        links = np.bincount(cells, weights, side * side).reshape(side, side)
        links = links + links.T
        matrix: Floats = np.diag(links.sum(axis=1) + self.prior * self._block_sizes) - links
        return matrix

    def _coarse_inverse(self, weights: Floats) -> Floats:
        # Battles say nothing of the mean. Holding it keeps the matrix regular, even with no prior.
        hold = np.outer(self._block_sizes, self._block_sizes) / self.size
        return np.asarray(np.linalg.inv(self._coarse(weights) + hold), dtype=np.float64)

    def _solve(self, weights: Floats, target: Floats) -> Floats:
        """Newton's step: directly for a small pool, else by two-level conjugate gradients."""
        inverse = self._coarse_inverse(weights)
        if self.size <= MOST_BLOCKS:
            return inverse @ target
        diagonal = self._diagonal(weights)
        step, direction, residual = np.zeros(self.size), np.zeros(self.size), target.copy()
        before, goal = np.inf, None
        for _ in range(_MOST_STEPS):
            coarse = inverse @ np.bincount(self._blocks, residual)
            guess = residual / diagonal + coarse[self._blocks]
            error = (residual * guess).sum()
            goal = 1e-6 * error if goal is None else goal
            if error <= goal:
                break
            direction = guess + error / before * direction
            flow = weights * (direction[self.first] - direction[self.second])
            change = self._sums(flow, -flow) + self.prior * direction + direction.mean()
            length = error / (direction * change).sum()
            step += length * direction
            residual -= length * change
            before = error
        step -= step.mean()
        return step
