"""What a LoRA adapter is to a model: the layers that it may change, and its place in memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Target:
    """A linear layer, as the outputs from `start` of the model's product that is known as `site`.

    Layers that are fused share a site. `order` is that in which the model keeps this one's rows.
    """

    site: Hashable
    rows: int
    columns: int
    start: int = 0
    order: Tensor | None = None


@dataclass(frozen=True)
class Factors:
    """One site's matrices, of several adapters. Its layers' A are side by side, as one product."""

    a: Tensor  # [adapter, input, layers * rank]
    b: dict[Target, Tensor]  # [adapter, rank, output], times the adapter's scale


@dataclass(frozen=True)
class Form:
    """Adapters of one form lay out their numbers alike, so one product can serve them all."""

    rank: int
    targets: frozenset[Target]
    size: int = field(compare=False)

    @classmethod
    def of(cls, rank: int, targets: Iterable[Target]) -> "Form":
        targets = frozenset(targets)
        return cls(rank, targets, rank * sum(each.rows + each.columns for each in targets))

    def factors(self, numbers: Tensor) -> dict[Hashable, Factors]:
        """Views of `numbers`, which has a row of `size` for each adapter."""
        sites = defaultdict(list)
        for target in sorted(self.targets, key=id):
            sites[target.site].append(target)
        used, factors = 0, {}

        def take(height: int, width: int) -> Tensor:
            nonlocal used
            used += height * width
            return numbers[:, used - height * width : used].view(-1, height, width)

        for site, targets in sites.items():
            a = take(targets[0].columns, len(targets) * self.rank)
            factors[site] = Factors(a, {each: take(self.rank, each.rows) for each in targets})
        return factors


@dataclass(frozen=True, eq=False)
class Adapter:
    """One loading of an adapter, at `offset` in the arena. No two are equal, whatever they hold."""

    form: Form
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.form.size
