"""Win rates at equal length from a judge's verdicts, with errors that hold for new prompts.

The model is Bradley and Terry's with terms for length. Its errors are not taken from the model but
from how much the prompts disagree, since verdicts on one prompt share its replies.
"""

import math
from typing import NamedTuple

import numpy as np

from modelyard.arena.scale import Floats, Integers, expected_score
from modelyard.arena.standing import Estimate

# Priors, in squared logits. Length's is the wider, so that where the verdicts cannot tell length
# from strength, the doubt stays in the intervals.
_STRENGTH_VARIANCE = 2.0
_LENGTH_VARIANCE = 9.0
# A reply that is longer by this much, as a logarithm, looks plainly longer.
_PLAINLY_LONGER = 0.2
# A few prompts can agree by luck, so each candidate's spread gets so many prompts of coin tosses.
_DOUBTED_PROMPTS = 2


class Verdicts(NamedTuple):
    """Columns with a row for each pair, where `score` is a's share of the win."""

    prompt: Integers
    a: Integers
    b: Integers
    score: Floats


class WinRates:
    """Each candidate's mean score against the others of the field, were their replies as long."""

    def __init__(self, verdicts: Verdicts, log_lengths: Floats) -> None:
        """`log_lengths` has a row for each candidate and a column for each prompt."""
        prompt, a, b, score = verdicts
        count, prompts = log_lengths.shape
        self._count, self._a, self._b = count, a, b
        self._terms = _length_terms(log_lengths[a, prompt] - log_lengths[b, prompt])
        self._prior = np.diag([1 / _STRENGTH_VARIANCE] * count + [1 / _LENGTH_VARIANCE] * 2)

        fitted = np.zeros(count + 2)
        for _ in range(50):
            chance = expected_score(fitted[a] - fitted[b] + fitted[count:] @ self._terms)
            weight, surprise = chance * (1 - chance), score - chance
            self._information = self._outer(weight)
            slope = np.append(self._by_candidate(surprise), self._terms @ surprise)
            step = np.linalg.solve(self._information + self._prior, slope - self._prior @ fitted)
            longest = np.abs(step).max()
            fitted += step / max(longest / 2, 1)
            if longest < 1e-4:
                break
        self._strengths, self._length_effects = fitted[:count], fitted[count:]

        cells, cell_a, cell_b = count * prompts, a * prompts + prompt, b * prompts + prompt
        pulls = np.bincount(cell_a, surprise, cells) - np.bincount(cell_b, surprise, cells)
        length_pulls = [np.bincount(prompt, term * surprise, prompts) for term in self._terms]
        by_prompt = np.vstack([pulls.reshape(count, prompts), *length_pulls])
        met = np.bincount(np.append(cell_a, cell_b), minlength=cells).reshape(count, prompts)
        self.prompts: Integers = np.count_nonzero(met, axis=1)
        """On how many each candidate has a verdict."""
        doubt = _DOUBTED_PROMPTS / np.minimum(self.prompts[a], self.prompts[b])
        self._spread = by_prompt @ by_prompt.T + self._outer(weight * doubt)

    @property
    def ranking(self) -> Integers:
        """The best first, and those with no verdict last."""
        return np.lexsort((-self._strengths.round(9), self.prompts == 0))

    @property
    def length_bias(self) -> float | None:
        """What a reply gains by being twice as long as its equal."""
        if not self._terms.any():
            return None
        doubled = self._length_effects @ _length_terms(np.array([math.log(2)]))
        return float(expected_score(doubled)[0]) - 0.5

    def leads(self, growth: float = 1) -> Floats:
        """By how many standard errors row leads column, or would on so many times the prompts."""
        covariance = self._covariance(growth)
        own = covariance.diagonal()
        errors = np.sqrt(own[:, None] + own - 2 * covariance + np.eye(self._count))
        judged = self.prompts > 0
        gaps = np.subtract.outer(self._strengths, self._strengths) * np.outer(judged, judged)
        return np.asarray(gaps / errors)

    def is_blurred_by_length(self, best: int, rivals: list[int]) -> bool:
        """Whether, whatever the verdicts, most of the doubt on a rival is what length is worth."""
        count, precision = self._count, self._outer(np.full(len(self._a), 0.25)) + self._prior
        gaps = np.eye(count)[rivals] - np.eye(count)[best]
        free, fixed = (
            (gaps @ covariance * gaps).sum(axis=1)
            for covariance in (
                np.linalg.inv(precision)[:count, :count],
                np.linalg.inv(precision[:count, :count]),
            )
        )
        return bool((free > 3 * fixed).any())

    def estimates(self, bars: Floats) -> list[Estimate]:
        """Each with an interval of its own number of standard errors."""
        chances = expected_score(np.subtract.outer(self._strengths, self._strengths))
        rates = (chances.sum(axis=1) - 0.5) / (self._count - 1)
        slopes = chances * (1 - chances) / (self._count - 1)
        gradients = np.diag(slopes.sum(axis=1)) - slopes
        margins = bars * np.sqrt((gradients @ self._covariance(1) * gradients).sum(axis=1))
        # In logits an interval reaches far enough towards a half, but never to 0 or 1.
        logits, reach = np.log(rates / (1 - rates)), margins / (rates * (1 - rates))
        lows = np.minimum(expected_score(logits - reach), rates - margins).clip(0, 1)
        highs = np.maximum(expected_score(logits + reach), rates + margins).clip(0, 1)
        return [
            Estimate(float(rate), float(low), float(high)) if prompts else Estimate(0.5, 0.0, 1.0)
            for rate, low, high, prompts in zip(rates, lows, highs, self.prompts, strict=True)
        ]

    def _covariance(self, growth: float) -> Floats:
        """The sandwich estimate for the strengths, with the length effects left free."""
        bread = np.linalg.inv(growth * self._information + self._prior)[: self._count]
        return np.asarray(bread @ (growth * self._spread + self._prior) @ bread.T)

    def _by_candidate(self, values: Floats) -> Floats:
        gains = np.bincount(self._a, values, self._count)
        return np.asarray(gains - np.bincount(self._b, values, self._count), dtype=np.float64)

    def _outer(self, weights: Floats) -> Floats:
        """XᵀWX, without the design matrix X, which is nearly all zeros."""
        count = self._count
        between = np.bincount(self._a * count + self._b, weights, count**2).reshape(count, count)
        between = between + between.T
        weighted = self._terms * weights
        outer = np.empty((count + 2, count + 2))
        outer[:count, :count] = np.diag(between.sum(axis=1)) - between
        outer[count:, :count] = [self._by_candidate(term) for term in weighted]
        outer[:count, count:] = outer[count:, :count].T
        outer[count:, count:] = weighted @ self._terms.T
        return outer


def _length_terms(log_ratios: Floats) -> Floats:
    """One judge cares how much longer a reply is, and another only that it is longer."""
    return np.stack([log_ratios, np.tanh(log_ratios / _PLAINLY_LONGER)])
