"""Keeps the caches of recent requests, so that a conversation's next turn starts from its last."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

State = TypeVar("State")

_MAX_ENTRIES = 128  # a look-up compares the prompt with each


@dataclass(eq=False)
class _Entry(Generic[State]):
    tokens: NDArray[np.int64]
    state: State
    size: int
    owner: Hashable


class Prefixes(Generic[State]):
    """A least-recently-used store, bounded in bytes. `divisible` states can be used in part.

    A state is found only under the `owner` that it was added with: the weights that made it.
    """

    def __init__(self, capacity: int, *, divisible: bool) -> None:
        self.capacity = capacity
        self._divisible = divisible
        self._entries: list[_Entry[State]] = []

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def find(
        self, prompt: list[int], owner: Hashable = None, most: int | None = None
    ) -> tuple[int, State | None]:
        """Return how many tokens need no reading, and their state. The last always needs it."""
        wanted = np.array(prompt[:-1][:most])
        length, best = 0, None
        for entry in self._entries:
            shared = _shared(entry.tokens, wanted) if entry.owner == owner else 0
            if shared > length and (self._divisible or shared == len(entry.tokens)):
                length, best = shared, entry
        if best is None:
            return 0, None
        self._entries.remove(best)
        self._entries.append(best)
        return length, best.state

    def add(self, tokens: list[int], state: State, size: int, owner: Hashable = None) -> None:
        if not tokens or size > self.capacity:
            return
        new = _Entry(np.array(tokens), state, size, owner)
        self._entries = [old for old in self._entries if not self._covers(new, old)]
        if not any(self._covers(old, new) for old in self._entries):
            self._entries.append(new)
        while self.size > self.capacity or len(self._entries) > _MAX_ENTRIES:
            del self._entries[0]

    def _covers(self, entry: _Entry[State], other: _Entry[State]) -> bool:
        if entry.owner != other.owner:
            return False
        usable = self._divisible or len(entry.tokens) == len(other.tokens)
        return usable and _shared(entry.tokens, other.tokens) == len(other.tokens)


def _shared(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
