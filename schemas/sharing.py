"""Which shared service a submission gets. A shared service's key says all that it serves."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

ADAPTER_RANKS = (16, 64, 256, 512)
"""The ranks that a service makes room for. They are few, so that it is seldom replaced."""

_PREFIX = "shared."  # no submission's id has a dot
_LEAST_CONTEXT = 2048  # costs next to nothing, and most variants then fit the same service


@dataclass(frozen=True, order=True)
class Shape:
    """What a service can serve."""

    weights: str
    """A hash of the artifact's key."""
    context: int
    adapter_rank: int = 0
    """The highest rank of an adapter that it takes. With 0 it takes none."""

    @classmethod
    def needed(cls, artifact_key: str, tokens: int, rank: int | None) -> Self:
        weights = hashlib.sha256(artifact_key.encode()).hexdigest()[:16]
        return cls(weights, tokens, min(r for r in ADAPTER_RANKS if r >= rank) if rank else 0)

    @classmethod
    def of_key(cls, key: str) -> Self | None:
        """None for a service of one submission alone."""
        if not key.startswith(_PREFIX):
            return None
        weights, context, rank = key.removeprefix(_PREFIX).split(".")[:3]
        return cls(weights, int(context), int(rank))

    @property
    def key(self) -> str:
        return f"{_PREFIX}{self.weights}.{self.context}.{self.adapter_rank}"

    @property
    def keys_of_its_weights(self) -> str:
        """As a pattern of NATS."""
        return f"{_PREFIX}{self.weights}.>"

    def covers(self, other: "Shape") -> bool:
        larger = self.context >= other.context and self.adapter_rank >= other.adapter_rank
        return larger and self.weights == other.weights


def choose_shape(need: Shape, proven: Iterable[Shape], model_context: int | None) -> Shape:
    """The first of the `proven` that is enough, else one that can take over from all of them.

    Only a service that has been ready is proven. One that never starts must fail nobody else.
    """
    proven = list(proven)
    if enough := next((shape for shape in proven if shape.covers(need)), None):
        return enough
    least = min(_LEAST_CONTEXT, model_context or 0)
    return replace(
        need,
        context=max(least, *(shape.context for shape in (need, *proven))),
        adapter_rank=max(shape.adapter_rank for shape in (need, *proven)),
    )
