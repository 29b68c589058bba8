"""Chooses the pairs that a judge is asked about, and stops asking about those clearly behind."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modelyard.arena.scale import Floats, Integers
from modelyard.arena.standing import HEADROOM, Estimate, Standing, fewest_prompts, shared_risk
from modelyard.arena.win_rates import Verdicts, WinRates

# The 5% is split between all the looks on the way and the one when nothing is left to ask.
_EARLY_RISK = 0.025
_LAST_RISK = 0.025
# The early bar is lowest at about ten times as many prompts.
_MIXTURE_PROMPTS = 8
# Further opponents say little more about one reply.
_MOST_OPPONENTS = 3
_FIRST_PROMPTS = 4
_SMALL_FIELD = 4


class Pair(NamedTuple):
    prompt: int
    a: str
    b: str


class Race:
    """Rounds of pairs, which depend on nothing but the names, the lengths and the verdicts."""

    def __init__(
        self,
        lengths: Mapping[str, Sequence[int]],
        *,
        correct_length: bool,
        known: Mapping[Pair, float | None] = {},
    ) -> None:
        """`lengths` are those of each candidate's replies. What is `known` is never asked."""
        self._names = sorted(lengths)
        self._index = {name: index for index, name in enumerate(self._names)}
        replies = np.array([lengths[name] for name in self._names], dtype=np.float64, ndmin=2)
        self._log_lengths = np.log1p(replies) * correct_length
        self._prompts = replies.shape[1]
        # Files are often sorted by topic, so their first prompts are no sample of them.
        self._turns = np.argsort(sorted(range(self._prompts), key=_lot))
        self._scores: dict[int, float] = {}
        self._counted: set[int] = set()
        self._round = self._plan()
        for pair in sorted(known):
            if pair.a in lengths and pair.b in lengths:
                self.record(pair, known[pair])

    def next_round(self) -> list[Pair]:
        """What to ask now. Empty once the race is decided, or there is nothing left to ask."""
        # Known verdicts are counted round by round, so that a race that was cut off mid-round
        # finishes that round. Any beyond it come from another race, and are counted at once.
        while True:
            missing = [key for key in self._round if key not in self._scores]
            answered = len(self._round) - len(missing)
            if self._round and not missing:
                self._counted.update(self._round)
            elif len(self._scores) > len(self._counted) + answered:
                self._counted.update(self._scores)
            else:
                return [self._pair(key) for key in missing]
            self._round = self._plan()

    def record(self, pair: Pair, score: float | None) -> None:
        """`score` is a's share of the win, or None if the judge gave no verdict."""
        a, b = self._index[pair.a], self._index[pair.b]
        key = self._key(pair.prompt, a, b)
        if score is None:
            self._scores.setdefault(key, math.nan)
        else:
            self._scores[key] = score if a < b else 1 - score

    def standing(self) -> Standing:
        """The finding from every verdict so far, which is valid whenever it is taken."""
        asked = self._asked(self._scores)
        judged = _judged(asked)
        if not len(judged.score):
            return Standing(dict.fromkeys(self._names, Estimate(0.5, 0.0, 1.0)), None, (), 0, None)
        rates = WinRates(judged, self._log_lengths)
        running, bars = _running(rates), _early_bar(rates.prompts)
        best, *rivals = running
        if rivals and not self._openings(asked, running)[1].any():
            leads, close = rates.leads()[running].max(axis=0), rivals

            def rivals_at(risk: float) -> list[int]:
                return [rival for rival in close if leads[rival] < _last_bar(risk)]

            rivals = rivals_at(shared_risk(_LAST_RISK, len(running), lambda r: len(rivals_at(r))))
            bars[running] = _last_bar(_LAST_RISK / 2)
        prompts = len(np.unique(judged.prompt))

        def would_tell(more: int) -> bool:
            bar = _last_bar(_LAST_RISK / 2) if more >= self._prompts else _early_bar(more)
            return bool((rates.leads(more / prompts)[best, rivals] >= bar + HEADROOM).all())

        estimates = rates.estimates(bars)
        return Standing(
            estimates={self._names[index]: estimates[index] for index in rates.ranking},
            best=self._names[best],
            rivals=tuple(self._names[rival] for rival in rivals),
            prompts=prompts,
            enough=fewest_prompts(prompts, would_tell) if rivals else None,
            length_bias=rates.length_bias,
            blurred_by_length=rates.is_blurred_by_length(best, rivals),
        )

    def _plan(self) -> list[int]:
        """The next prompts for those in the running that have had the fewest."""
        if len(self._names) < 2 or not self._prompts:
            return []
        asked = self._asked(self._counted)
        running = _running(WinRates(_judged(asked), self._log_lengths))
        opponents, is_open = self._openings(asked, running)
        if not is_open.any():
            return []
        # Every prompt has its turn before any reply meets a second opponent.
        turns = opponents * self._prompts + self._turns
        first = int(turns[is_open].min())
        lap = first // self._prompts
        due = is_open & (turns < min(_end_of_round(first), (lap + 1) * self._prompts))
        prompts = np.flatnonzero(due.any(axis=0))
        field = np.array(running)
        return [
            key
            for prompt in prompts[np.argsort(self._turns[prompts])].tolist()
            for key in self._match(prompt, lap, field[due[:, prompt]].tolist(), running)
        ]

    def _match(self, prompt: int, lap: int, due: list[int], running: list[int]) -> Iterator[int]:
        """Pair by lot. One left over, such as a newcomer, meets the best that it has not met."""
        due.sort(key=lambda index: _lot(prompt, lap, self._names[index]))
        # Every gap that matters is to the leader, so as with Dunnett's control it meets √k others.
        leader = running[0]
        if len(due) > _SMALL_FIELD and leader in due:
            due.remove(leader)
            unmet = [a for a in due if self._key(prompt, a, leader) not in self._counted]
            for a in unmet[: math.isqrt(len(due) + 1)]:
                due.remove(a)
                yield self._key(prompt, a, leader)
        while due:
            a = due.pop()
            for b in (*due, *running):
                if b != a and (key := self._key(prompt, a, b)) not in self._counted:
                    if b in due:
                        due.remove(b)
                    yield key
                    break

    def _openings(self, asked: Verdicts, running: list[int]) -> tuple[Integers, NDArray[np.bool_]]:
        """For each reply of those in the running: its opponents so far, and if it can meet more."""
        prompts, sides = np.tile(asked.prompt, 2), np.append(asked.a, asked.b)
        cells, shape = sides * self._prompts + prompts, self._log_lengths.shape
        is_running = np.zeros(len(self._names), dtype=np.bool_)
        is_running[running] = True
        close = cells[is_running[np.append(asked.b, asked.a)]]
        met, met_running = (
            np.bincount(each, minlength=math.prod(shape)).reshape(shape)[running]
            for each in (cells, close)
        )
        return met, (met < _MOST_OPPONENTS) & (met_running < len(running) - 1)

    def _asked(self, keys: Collection[int]) -> Verdicts:
        # Sorted, so that the order in which verdicts came cannot move a sum's last digit.
        ordered = np.sort(np.fromiter(keys, np.int64, len(keys)))
        scores = np.fromiter(map(self._scores.__getitem__, ordered.tolist()), np.float64, len(keys))
        rest, b = np.divmod(ordered, len(self._names))
        prompt, a = np.divmod(rest, len(self._names))
        return Verdicts(prompt, a, b, scores)

    def _key(self, prompt: int, a: int, b: int) -> int:
        return (prompt * len(self._names) + min(a, b)) * len(self._names) + max(a, b)

    def _pair(self, key: int) -> Pair:
        rest, b = divmod(key, len(self._names))
        prompt, a = divmod(rest, len(self._names))
        return Pair(prompt, self._names[a], self._names[b])


def _judged(asked: Verdicts) -> Verdicts:
    kept = ~np.isnan(asked.score)
    return Verdicts(asked.prompt[kept], asked.a[kept], asked.b[kept], asked.score[kept])


def _running(rates: WinRates) -> list[int]:
    """Those that are not clearly behind another, the best first."""
    bars = _early_bar(np.minimum.outer(rates.prompts, rates.prompts))
    behind = set(np.nonzero(rates.leads() >= bars)[1].tolist())
    return [index for index in rates.ranking.tolist() if index not in behind]


def _early_bar(prompts: ArrayLike) -> Floats:
    """Robbins's normal mixture: standard errors that luck hardly ever reaches, at any look."""
    share = _MIXTURE_PROMPTS / np.maximum(prompts, 1)
    return np.asarray(np.sqrt((1 + share) * (np.log1p(1 / share) - 2 * math.log(_EARLY_RISK))))


def _last_bar(risk: float) -> float:
    return -NormalDist().inv_cdf(risk)


def _end_of_round(turn: int) -> int:
    end = 0
    while end <= turn:
        end += max(_FIRST_PROMPTS, end // 4)
    return end


def _lot(*words: object) -> bytes:
    return hashlib.blake2b(repr(words).encode(), digest_size=8).digest()
