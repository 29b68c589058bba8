"""What the engine asks of a model, whichever way it keeps its cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from modelyard.services.predictor.adapters import Adapter, Target
from modelyard.services.predictor.adapters.arena import Arena
from modelyard.services.predictor.fit import Fit


class Cache(Protocol):
    """One prompt's state, and its samples'. The model has read `filled` of the prompt's tokens."""

    prompt: list[int]
    filled: int
    adapter: Adapter | None
    is_kept: bool
    """Whether later requests may start from it."""


C = TypeVar("C", bound=Cache)


@dataclass(frozen=True)
class Feed(Generic[C]):
    """One cache's tokens in a step: more of the prompt, or a token for each of `samples`."""

    cache: C
    tokens: list[int]
    samples: list[int]
    logit_rows: int

    @classmethod
    def prompt(cls, cache: C, count: int, *, scored_from: int | None = None) -> Self:
        """Read on in the prompt. Its last token yields logits, as do all that are `scored_from`."""
        end = cache.filled + count
        tokens = cache.prompt[cache.filled : end]
        first = len(cache.prompt) - 1 if scored_from is None else scored_from
        return cls(cache, tokens, [], max(0, min(len(tokens), cache.filled + len(tokens) - first)))

    @classmethod
    def reply(cls, cache: C, tokens: dict[int, int]) -> Self:
        """Extend these samples, by number. A sample that is left out has ended."""
        return cls(cache, list(tokens.values()), list(tokens), len(tokens))


class LanguageModel(Protocol[C]):
    fit: Fit
    device: torch.device
    vocab_size: int
    context: int
    arena: Arena
    targets: Mapping[str, Target]
    """The layers that an adapter may change, by their names in its file."""

    def cache_bytes(self, prompt_length: int, n: int, max_tokens: int) -> int:
        """The most memory that such a request's cache can take."""

    def open(
        self,
        prompt: list[int],
        n: int,
        max_tokens: int,
        adapter: Adapter | None = None,
        *,
        reuse: int | None = None,
    ) -> C:
        """Start a cache, already filled as far as an earlier request on this adapter allows.

        It takes over at most `reuse` tokens, if that is given.
        """

    def grow(self, cache: C, samples: list[int], max_tokens: int) -> None:
        """Make room for this many tokens of each of these samples. The others have ended."""

    def forward(self, feeds: list[Feed[C]]) -> Tensor:
        """Advance each cache, and return the feeds' `logit_rows` in order, in float32."""

    def close(self, cache: C) -> None:
        """Keep what a later request could start from."""
