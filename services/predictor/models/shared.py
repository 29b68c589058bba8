"""Serves a network whose attention is ours: one pass a step, and one copy of each prompt."""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from modelyard.services.predictor.adapters import Adapter, Target
from modelyard.services.predictor.adapters.arena import Arena
from modelyard.services.predictor.adapters.mix import Mix
from modelyard.services.predictor.fit import Fit
from modelyard.services.predictor.models import Feed
from modelyard.services.predictor.models.attention import Batch, SharedCache
from modelyard.services.predictor.prefixes import Prefixes


class Network(Protocol):
    vocab_size: int
    cache_shape: tuple[int, int, int]  # layers, key heads, channels
    targets: Mapping[str, Target]

    def __call__(self, batch: Batch) -> Tensor:
        """Return the logits of the batch's wanted rows."""


class SharedModel:
    def __init__(self, network: Network, fit: Fit) -> None:
        self.fit, self.device, self.context = fit, fit.way.device, fit.context
        self.vocab_size = network.vocab_size
        self.arena, self.targets = Arena(fit.adapters, fit.way), network.targets
        self._network, self._dtype = network, fit.way.dtype
        self._prefixes: Prefixes[list[Tensor]] = Prefixes(fit.prefixes, divisible=True)

    def __str__(self) -> str:
        return f"{self._network} with a shared cache"

    def cache_bytes(self, prompt_length: int, n: int, max_tokens: int) -> int:
        token_bytes = 2 * math.prod(self._network.cache_shape) * self._dtype.itemsize
        return token_bytes * (prompt_length + n * max_tokens)

    def open(
        self,
        prompt: list[int],
        n: int,
        max_tokens: int,
        adapter: Adapter | None = None,
        *,
        reuse: int | None = None,
    ) -> SharedCache:
        length, earlier = self._prefixes.find(prompt, adapter, reuse)
        layers, heads, channels = self._network.cache_shape
        empty = torch.empty(2, heads, 0, channels, dtype=self._dtype, device=self.device)
        cache = SharedCache(prompt, list(earlier or [empty] * layers), length, adapter)
        cache.resize(len(prompt) + n * max_tokens)
        return cache

    def grow(self, cache: SharedCache, samples: list[int], max_tokens: int) -> None:
        cache.keep(samples)
        cache.resize(len(cache.prompt) + len(samples) * max_tokens)

    def forward(self, feeds: list[Feed[SharedCache]]) -> Tensor:
        spans = [(feed.cache.adapter, len(feed.tokens)) for feed in feeds]
        mix = Mix(self.arena, spans) if any(adapter for adapter, _ in spans) else None
        return self._network(Batch(feeds, self.device, mix)).float()

    def close(self, cache: SharedCache) -> None:
        if not cache.is_kept:
            return
        # Of several replies there is no telling which the caller will go on with.
        reply = next(iter(cache.replies.values())) if len(cache.replies) == 1 else []
        tokens = cache.prompt[: cache.filled] + reply
        capacity, token_bytes = self._prefixes.capacity, self.cache_bytes(1, 0, 0)
        if len(tokens) < cache.size // 2 or cache.size * token_bytes > capacity:
            tokens = tokens[: capacity // token_bytes]
            cache.resize(len(tokens))
        self._prefixes.add(tokens, cache.slots, cache.size * token_bytes, cache.adapter)
