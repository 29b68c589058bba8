"""Serves any other transformers model through its own cache, with a copy for each sample."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from modelyard.services.predictor.adapters import Adapter, Target
from modelyard.services.predictor.adapters.arena import Arena
from modelyard.services.predictor.adapters.mix import Mix
from modelyard.services.predictor.fit import Fit
from modelyard.services.predictor.models import Feed
from modelyard.services.predictor.models.adapted import adapted
from modelyard.services.predictor.models.pretrained import cache_name, rope_switch
from modelyard.services.predictor.prefixes import Prefixes

_PROBE_TOKENS = 12
_PROBE_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.04}  # of the largest logit


class Caching(Enum):
    """How far a model's cache can be trusted, best first."""

    CHUNKS = "a copied cache"
    TOKENS = "a copied cache and whole prompts"
    NONE = "no cache"


@dataclass
class CopiedCache:
    """`state` is the model's own cache of the first `seen` tokens of each of `rows`."""

    prompt: list[int]
    filled: int = 0
    seen: int = 0
    state: Any = None
    rows: dict[int, list[int]] = field(default_factory=dict)
    adapter: Adapter | None = None
    is_kept: bool = True


class CopiedModel:
    def __init__(
        self,
        model: Any,
        fit: Fit,
        targets: Mapping[str, Target] | None = None,
        *,
        chunks: bool = True,
    ) -> None:
        config = model.config.get_text_config(decoder=True)
        self.fit, self.device, self.context = fit, fit.way.device, fit.context
        self.vocab_size: int = config.vocab_size
        self.arena, self.targets = Arena(fit.adapters, fit.way), targets or {}
        self._model = model
        self._switch = rope_switch(config)
        self._takes = inspect.signature(model.forward).parameters
        self._cache_name = cache_name(model)
        self._prefixes: Prefixes[Any] = Prefixes(0, divisible=False)
        for self._caching in list(Caching)[0 if chunks else 1 :]:
            if self._caching is Caching.NONE or self._matches_a_plain_pass():
                break
        short, long = (_bytes(self._read(list(range(2, 2 + n))).state) for n in (2, _PROBE_TOKENS))
        self._token_bytes = max(0, long - short) // (_PROBE_TOKENS - 2)
        self._fixed_bytes = short
        if self._caching is Caching.CHUNKS:
            self._prefixes.capacity = fit.prefixes

    def __str__(self) -> str:
        return f"transformers' {type(self._model).__name__} with {self._caching.value}"

    def cache_bytes(self, prompt_length: int, n: int, max_tokens: int) -> int:
        return n * (self._fixed_bytes + self._token_bytes * (prompt_length + max_tokens))

    def open(
        self,
        prompt: list[int],
        n: int,
        max_tokens: int,
        adapter: Adapter | None = None,
        *,
        reuse: int | None = None,
    ) -> CopiedCache:
        length, state = self._prefixes.find(prompt, adapter, reuse)
        return CopiedCache(prompt, length, length, copy.deepcopy(state), adapter=adapter)

    def grow(self, cache: CopiedCache, samples: list[int], max_tokens: int) -> None:
        """transformers' caches grow by themselves."""

    def forward(self, feeds: list[Feed[CopiedCache]]) -> Tensor:
        return torch.cat([self._reply(f) if f.samples else self._prompt(f) for f in feeds])

    def close(self, cache: CopiedCache) -> None:
        """The prompt's state was kept before the samples changed it."""

    def _prompt(self, feed: Feed[CopiedCache]) -> Tensor:
        cache = feed.cache
        cache.filled += len(feed.tokens)
        if not feed.logit_rows and self._caching is not Caching.CHUNKS:
            return torch.empty(0, self.vocab_size, device=self.device)
        is_read = cache.filled == len(cache.prompt)
        # LongRoPE turns even the first positions by the whole prompt's length.
        looks_ahead = feed.logit_rows and len(cache.prompt) > (self._switch or len(cache.prompt))
        if self._caching is not Caching.CHUNKS or cache.seen > cache.filled - len(feed.tokens):
            cache.state = None
        tokens = cache.prompt if looks_ahead else cache.prompt[: cache.filled]
        wanted = range(cache.filled - max(feed.logit_rows, 1), cache.filled)
        logits = self._run(cache, [tokens], wanted)
        size = _bytes(cache.state) if is_read and cache.is_kept else 0
        if 0 < size <= self._prefixes.capacity:
            self._prefixes.add(cache.prompt, copy.deepcopy(cache.state), size, cache.adapter)
        return logits[: feed.logit_rows]

    def _reply(self, feed: Feed[CopiedCache]) -> Tensor:
        cache = feed.cache
        before = list(cache.rows)
        sources = [before.index(sample) if before else 0 for sample in feed.samples]
        if cache.state is not None and len(sources) != max(len(before), 1):
            cache.state.reorder_cache(torch.tensor(sources, device=self.device))
        cache.rows = {
            sample: [*cache.rows.get(sample, cache.prompt), token]
            for sample, token in zip(feed.samples, feed.tokens, strict=True)
        }
        return self._run(cache, list(cache.rows.values()))

    def _run(
        self, cache: CopiedCache, rows: list[list[int]], wanted: range | None = None
    ) -> Tensor:
        """Bring the cache up to the end of `rows`, and return the logits there, or at `wanted`."""
        length = len(rows[0])
        if cache.state is None or (self._switch and cache.seen <= self._switch < length):
            cache.state, cache.seen = None, 0
        arguments: dict[str, Any] = {"use_cache": self._caching is not Caching.NONE}
        if cache.state is not None:
            positions = torch.arange(cache.seen, length, device=self.device).expand(len(rows), -1)
            arguments |= {self._cache_name: cache.state, "position_ids": positions}
        wanted = wanted or range(length - 1, length)
        kept = torch.arange(wanted.start, wanted.stop, device=self.device) - cache.seen
        arguments["logits_to_keep"] = len(wanted) if wanted.stop == length else kept
        tokens = torch.tensor([row[cache.seen :] for row in rows], device=self.device)
        with adapted(Mix(self.arena, [(cache.adapter, tokens.numel())])):
            output = self._model(
                input_ids=tokens,
                **{name: value for name, value in arguments.items() if name in self._takes},
            )
        cache.state = output.get(self._cache_name) if arguments["use_cache"] else None
        cache.seen = length
        logits: Tensor = (
            output.logits if output.logits.shape[1] == len(kept) else output.logits[:, kept]
        )
        return logits.flatten(0, 1).float()

    def _read(self, prompt: list[int], chunks: int = 1) -> CopiedCache:
        cache = CopiedCache(prompt)
        for _ in range(chunks):
            self._prompt(Feed.prompt(cache, len(prompt) // chunks))
        return cache

    def _matches_a_plain_pass(self) -> bool:
        """Try what serving does: read in chunks, copy, fork, and drop a sample."""
        prompt = list(range(2, 2 + _PROBE_TOKENS))
        plain = self._model(input_ids=torch.tensor([[*prompt, 7, 9]], device=self.device))
        try:
            cache = copy.deepcopy(self._read(prompt, chunks=2))
            self._reply(Feed.reply(cache, {0: 5, 1: 7}))
            logits = self._reply(Feed.reply(cache, {1: 9}))
        except Exception:  # noqa: BLE001 - each model has its own way to refuse
            return False
        dtype, layers = self.fit.way.dtype, getattr(cache.state, "layers", ())
        recurs = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)
        if recurs and dtype != torch.float32 and self._caching is Caching.CHUNKS:
            return False  # a recurrent state that is lost between chunks can pass for rounding
        expected = plain.logits[:, -1]
        error = (logits - expected).abs().max()
        allowed = _PROBE_TOLERANCE[dtype] * expected.abs().max()
        return cache.state is not None and bool(error <= allowed)


def _bytes(state: Any) -> int:
    """The memory held by the tensors in a transformers cache."""
    if isinstance(state, Tensor):
        return state.untyped_storage().nbytes()
    if isinstance(state, list | tuple):
        return sum(map(_bytes, state))
    if isinstance(state, dict):
        return sum(map(_bytes, state.values()))
    is_cache = type(state).__name__.endswith(("Cache", "Layer"))
    return _bytes(vars(state)) if is_cache else 0
