"""Judges whose truth is known, and races run before them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from modelyard.arena.racing import Pair, Race
from modelyard.arena.scale import Floats, expected_score

# What the first reply gains by its length, in logits. The race's model has only the first exactly.
LENGTH_BIASES = {
    "ratio": lambda a, b: np.log(a / b),
    "longer": lambda a, b: 0.7 * np.sign(a - b),
    "words": lambda a, b: (a - b) / 200,
    "none": lambda a, b: 0.0 * (a - b),
}


@dataclass(frozen=True)
class Judge:
    """Spreads and biases are in logits."""

    noise: float = 1.0
    """Of each call, on its own."""
    reply_spread: float = 0.0
    """Of a reply's quality, which every pair with that reply shares."""
    prompt_spread: float = 0.0
    """Of the logarithm of how much a prompt brings out the candidates' differences."""
    alike: float = 0.0
    """The share of prompts on which all replies tie."""
    tie_band: float = 0.0
    position_bias: float = 0.5
    length_bias: str = "ratio"
    is_person: bool = False
    """Sees one order, and is not corrected for length."""

    @cache  # noqa: B019
    def win_rate(self, gap: float) -> float:
        """The expected score at equal length, by quadrature over prompts and replies."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(60)
        weights /= weights.sum()
        leads = np.add.outer(
            gap * np.exp(self.prompt_spread * nodes), 2**0.5 * self.reply_spread * nodes
        )
        scores = [
            weights @ expected_score((leads + position + band) / self.noise) @ weights
            for position in (-self.position_bias, self.position_bias)
            for band in (-self.tie_band, self.tie_band)
        ]
        return float(self.alike / 2 + (1 - self.alike) * np.mean(scores))

    @cache  # noqa: B019
    def gap(self, win_rate: float) -> float:
        gaps = np.linspace(0, 8, 161)
        return float(np.interp(win_rate, [self.win_rate(gap) for gap in gaps], gaps))


JUDGES = {
    "noisy": Judge(),
    "typical": Judge(reply_spread=1, prompt_spread=0.5, tie_band=0.5, position_bias=0.8),
    "steady": Judge(noise=0.3, reply_spread=1, position_bias=0.2, length_bias="longer"),
    "tying": Judge(reply_spread=0.7, prompt_spread=0.5, alike=0.3, tie_band=1, length_bias="words"),
    "person": Judge(reply_spread=1, tie_band=0.5, length_bias="none", is_person=True),
}


class Field:
    """Candidates with a reply to each prompt, and the judge's score for every pair of them."""

    def __init__(
        self,
        judge: Judge,
        strengths: Sequence[float],
        prompts: int,
        seed: int,
        *,
        wordiness: Sequence[float] | None = None,
    ) -> None:
        random, count = np.random.default_rng(seed), len(strengths)
        self.judge, self.strengths = judge, np.array(strengths)
        self.names = [random.bytes(4).hex() for _ in strengths]
        self._index = {name: index for index, name in enumerate(self.names)}
        usual = np.exp(random.normal(0, 0.15, count)) if wordiness is None else np.array(wordiness)
        sizes = random.normal(5, 0.5, (prompts, 1)) + random.normal(0, 0.4, (prompts, count))
        lengths = np.ceil(usual * np.exp(sizes))
        self.lengths = dict(zip(self.names, lengths.T.astype(int).tolist(), strict=True))

        # The file is sorted, with the prompts that tell least at its start.
        telling = np.sort(np.exp(random.normal(0, judge.prompt_spread, prompts)))
        quality = np.outer(telling, strengths) + random.normal(0, judge.reply_spread, lengths.shape)
        leads = quality[:, :, None] - quality[:, None, :] + judge.position_bias
        leads += LENGTH_BIASES[judge.length_bias](lengths[:, :, None], lengths[:, None, :])
        leads += random.logistic(0, judge.noise, leads.shape)
        as_first = 0.5 + 0.5 * np.sign(leads) * (np.abs(leads) > judge.tie_band)
        as_first[random.random(prompts) < judge.alike] = 0.5
        as_second = 1 - as_first.transpose(0, 2, 1)
        share = random.integers(2, size=leads.shape) if judge.is_person else 0.5
        self.scores: Floats = share * as_first + (1 - share) * as_second

    @property
    def truth(self) -> dict[str, float]:
        gaps = np.subtract.outer(self.strengths, self.strengths).round(9).tolist()
        rates = [(sum(map(self.judge.win_rate, row)) - 0.5) / (len(row) - 1) for row in gaps]
        return dict(zip(self.names, rates, strict=True))

    def score(self, pair: Pair) -> float:
        return float(self.scores[pair.prompt, self._index[pair.a], self._index[pair.b]])

    def race(
        self, known: Mapping[Pair, float | None] = {}, names: Sequence[str] | None = None
    ) -> Race:
        lengths = {name: self.lengths[name] for name in names or self.names}
        return Race(lengths, correct_length=not self.judge.is_person, known=known)

    def verdicts(self, race: Race) -> Iterator[tuple[Pair, float]]:
        """Answer the race, a pair at a time."""
        while pairs := race.next_round():
            for pair in pairs:
                race.record(pair, score := self.score(pair))
                yield pair, score
