"""Adds to each row of a step what its own adapter changes."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from modelyard.services.predictor.adapters import Adapter, Factors
from modelyard.services.predictor.adapters.arena import Arena


@dataclass
class _Run:
    """Adapters of one form that are neighbours in the arena and in the step, with `rows` each."""

    adapters: list[Adapter]
    start: int
    rows: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * len(self.adapters)

    def goes_on_with(self, adapter: Adapter, start: int, rows: int) -> bool:
        last = self.adapters[-1]
        adjoins = (start, rows, adapter.offset) == (self.stop, self.rows, last.end)
        return adjoins and adapter.form == last.form


class Mix:
    """`spans` are the step's rows in order, counted by adapter. None is the base.

    Any order is right. The arena's is fastest, since each run is one batched product.
    """

    def __init__(self, arena: Arena, spans: Iterable[tuple[Adapter | None, int]]) -> None:
        runs: list[_Run] = []
        start = 0
        for adapter, same in itertools.groupby(spans, key=lambda span: span[0]):
            rows = sum(count for _, count in same)
            if adapter and runs and runs[-1].goes_on_with(adapter, start, rows):
                runs[-1].adapters.append(adapter)
            elif adapter:
                runs.append(_Run([adapter], start, rows))
            start += rows
        # The only adapter of a step has every row, however the model has shaped them.
        self.is_uniform = len(runs) == 1 and runs[0].rows == start
        self.sites: dict[Hashable, list[tuple[slice, Factors]]] = defaultdict(list)
        for run in runs:
            span = slice(None) if self.is_uniform else slice(run.start, run.stop)
            for site, factors in arena.factors(run.adapters[0], len(run.adapters)).items():
                self.sites[site].append((span, factors))

    def add(self, site: Hashable, x: Tensor, y: Tensor) -> Tensor:
        """Change `y` in place, which is the base's product of the rows `x`, and return it."""
        for span, factors in self.sites.get(site, ()):
            count = factors.a.shape[0]
            low = torch.bmm(x[span].unflatten(0, (count, -1)).to(factors.a.dtype), factors.a)
            outputs = y[span].unflatten(0, (count, -1))
            parts = low.chunk(len(factors.b), dim=2)
            for part, (target, b) in zip(parts, factors.b.items(), strict=True):
                outputs.narrow(2, target.start, target.rows).add_(torch.bmm(part, b))
        return y
