"""Battles counted by pair of models, so that a millionth vote takes no more room than a tenth."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from modelyard.arena.scale import Integers
from modelyard.schemas.arena import Vote, Winner

Battle = tuple[str, str, Winner]

_COLUMN = {"model_a": 0, "model_b": 1, "tie": 2}
_MIRRORED = np.array([1, 0, 2])
_SHIFT = 32


class Results(NamedTuple):
    wins: int = 0
    losses: int = 0
    ties: int = 0


def _empty(*shape: int) -> Integers:
    return np.zeros((0, *shape), dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Tally:
    """Never changed in place, so one thread can read it while another makes the next."""

    models: Mapping[str, int] = field(default_factory=dict)
    """Each model's number, in the order of their first battles."""
    generations: Mapping[str, int] = field(default_factory=dict)
    """Of the models that have battled since a redeploy."""
    pairs: Integers = field(default_factory=_empty)
    """Sorted. Each holds two model numbers, the lower one first."""
    counts: Integers = field(default_factory=lambda: _empty(3))
    """For each pair: wins of the first, wins of the second, and ties."""
    earlier: Integers = field(default_factory=lambda: _empty(2, 3))
    """For each pair and each of its models: `counts` as that model's generation began."""

    @property
    def first(self) -> Integers:
        return self.pairs >> _SHIFT

    @property
    def second(self) -> Integers:
        return self.pairs & (1 << _SHIFT) - 1

    def with_battles(self, battles: Mapping[Battle, int]) -> Self:
        """With so many more of each battle."""
        side_a, side_b, winners = zip(*battles, strict=True) if battles else ((), (), ())
        models = self.models
        named = dict.fromkeys(chain(*zip(side_a, side_b, strict=True)))
        if newcomers := [name for name in named if name not in models]:
            models = {**models, **{name: n for n, name in enumerate(newcomers, len(models))}}
        a, b = _numbers(side_a, models), _numbers(side_b, models)
        column = _numbers(winners, _COLUMN)
        keys = np.minimum(a, b) << _SHIFT | np.maximum(a, b)
        new = np.setdiff1d(keys, self.pairs)
        places = np.searchsorted(self.pairs, new)
        pairs = np.insert(self.pairs, places, new)
        counts = np.insert(self.counts, places, 0, axis=0)
        cells = np.searchsorted(pairs, keys), np.where(a < b, column, _MIRRORED[column])
        np.add.at(counts, cells, np.fromiter(battles.values(), np.int64))
        earlier = np.insert(self.earlier, places, 0, axis=0)
        return replace(self, models=models, pairs=pairs, counts=counts, earlier=earlier)

    def with_votes(self, votes: Iterable[Vote]) -> Self:
        tally = self
        battles: dict[Battle, int] = {}
        for vote in votes:
            sides = (vote.model_a, vote.generation_a), (vote.model_b, vote.generation_b)
            for model, generation in sides:
                if generation > tally.generations.get(model, 1):
                    tally = tally.with_battles(battles)._redeployed(model, generation)
                    battles = {}
            battle = vote.model_a, vote.model_b, vote.winner
            battles[battle] = battles.get(battle, 0) + 1
        return tally.with_battles(battles)

    def results(self, generations: Mapping[str, int]) -> dict[str, dict[str, Results]]:
        """How each of these models has done against each opponent, in the generation given."""
        names = list(self.models)
        found: dict[str, dict[str, Results]] = {model: {} for model in generations}
        current = [
            self.models[model]
            for model, generation in generations.items()
            if model in self.models and generation == self.generations.get(model, 1)
        ]
        ends = self.first, self.second
        for side, columns in enumerate((np.arange(3), _MIRRORED)):
            rows = np.flatnonzero(np.isin(ends[side], current))
            since = (self.counts[rows] - self.earlier[rows, side])[:, columns].tolist()
            for own, other, row in zip(ends[side][rows], ends[1 - side][rows], since, strict=True):
                found[names[own]][names[other]] = Results(*row)
        return found

    def as_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez_compressed(
            file,
            models=np.array(list(self.models), dtype=np.str_),
            generations=np.array([self.generations.get(model, 1) for model in self.models]),
            pairs=self.pairs,
            counts=self.counts,
            earlier=self.earlier,
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            names = arrays["models"].tolist()
            generations = zip(names, arrays["generations"].tolist(), strict=True)
            return cls(
                models={name: number for number, name in enumerate(names)},
                generations={
                    name: generation for name, generation in generations if generation > 1
                },
                pairs=arrays["pairs"],
                counts=arrays["counts"],
                earlier=arrays["earlier"],
            )

    def _redeployed(self, model: str, generation: int) -> Self:
        earlier = self.earlier.copy()
        for side, end in enumerate((self.first, self.second)):
            rows = end == self.models.get(model, -1)
            earlier[rows, side] = self.counts[rows]
        return replace(self, generations={**self.generations, model: generation}, earlier=earlier)


def _numbers(names: Sequence[str], numbers: Mapping[str, int]) -> Integers:
    return np.fromiter(map(numbers.__getitem__, names), np.int64, len(names))
