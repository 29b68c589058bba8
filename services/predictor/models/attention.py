"""Attention for a ragged batch, in which all of a request's samples share its prompt's cache."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from modelyard.services.predictor.adapters import Adapter
from modelyard.services.predictor.adapters.mix import Mix
from modelyard.services.predictor.models import Feed

_PROMPT = -1
_MASK_ALIGNMENT = 16


class SharedCache:
    """One request's keys and values, as [key or value, head, slot, channel] for each layer.

    The prompt has the first slots. The samples' tokens follow as they come, each marked with
    its owner and position, and a mask shows a sample only the prompt and itself.
    """

    def __init__(
        self, prompt: list[int], slots: list[Tensor], filled: int, adapter: Adapter | None = None
    ) -> None:
        self.prompt, self.slots, self.filled, self.adapter = prompt, slots, filled, adapter
        self.used, self.is_kept = filled, True
        self.replies: dict[int, list[int]] = {}
        self.owners = torch.full((filled,), _PROMPT, device=slots[0].device)
        self.positions = torch.arange(filled, device=slots[0].device)

    @property
    def size(self) -> int:
        return self.slots[0].shape[2]

    def resize(self, size: int) -> None:
        """Move to this many slots, a layer at a time, since two whole copies might not fit."""
        self.used = used = min(self.used, size)
        for number, old in enumerate(self.slots):
            self.slots[number] = old.new_empty(*old.shape[:2], size, old.shape[3])
            self.slots[number][:, :, :used] = old[:, :, :used]
        unused = torch.arange(used, size, device=self.positions.device)
        self.owners = pad(self.owners[:used], (0, size - used), value=_PROMPT)
        self.positions = torch.cat([self.positions[:used], unused])

    def claim(self, feed: "Feed[SharedCache]") -> slice:
        """Return the slots for a feed's tokens."""
        if len(feed.samples) < len(self.replies):
            self.keep(feed.samples)
        new = slice(self.used, self.used + len(feed.tokens))
        self.used = new.stop
        if not feed.samples:
            self.filled = self.used
            return new
        self.owners[new] = self.owners.new_tensor(feed.samples)
        self.positions[new] = self.filled + len(self.replies.get(feed.samples[0], ()))
        for sample, token in zip(feed.samples, feed.tokens, strict=True):
            self.replies.setdefault(sample, []).append(token)
        return new

    def keep(self, samples: list[int]) -> None:
        """Drop the other samples, and close the gaps that they leave."""
        owners = self.owners[self.filled : self.used]
        kept = torch.isin(owners, owners.new_tensor(samples)).nonzero()[:, 0] + self.filled
        self.used = self.filled + len(kept)
        for layer in self.slots:  # a copy of all layers at once might not fit
            layer[:, :, self.filled : self.used] = layer.index_select(2, kept)
        self.owners[self.filled : self.used] = self.owners[kept]
        self.positions[self.filled : self.used] = self.positions[kept]
        self.replies = {sample: self.replies[sample] for sample in samples}


@dataclass(frozen=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None


class Batch:
    """All the tokens of one step, end to end. `wanted` are the rows that yield logits."""

    def __init__(
        self, feeds: list[Feed[SharedCache]], device: torch.device, mix: Mix | None = None
    ) -> None:
        self.mix = mix
        self._spans = [_Span(feed.cache, feed.cache.claim(feed)) for feed in feeds]
        self._lengths = [len(feed.tokens) for feed in feeds]
        self.tokens = torch.tensor([t for feed in feeds for t in feed.tokens], device=device)
        self.positions = torch.cat([span.positions for span in self._spans])
        ends = zip(itertools.accumulate(self._lengths), feeds, strict=True)
        wanted = [row for end, feed in ends for row in range(end - feed.logit_rows, end)]
        self.wanted = torch.tensor(wanted, dtype=torch.long, device=device)

    def attend(self, layer: int, queries: Tensor, keys_values: Tensor, rule: Rule) -> Tensor:
        """Store `keys_values` [token, 2, head, channel] and attend with [token, head, channel].

        Returns [token, heads * channels].
        """
        tokens, _, heads, channels = keys_values.shape
        # The query heads that share a key head become extra rows, so each key is read once.
        rows = queries.reshape(tokens, heads, -1, channels).transpose(0, 1)
        group = rows.shape[2]
        rows = rows.reshape(1, heads, tokens * group, channels)
        new = keys_values.permute(1, 2, 0, 3)
        if len(self._spans) == 1:
            mixed = self._spans[0].attend(layer, rows, new, group, rule)
        else:
            parts = zip(
                self._spans,
                rows.split_with_sizes([length * group for length in self._lengths], dim=2),
                new.split_with_sizes(self._lengths, dim=2),
                strict=True,
            )
            mixed = torch.cat([s.attend(layer, q, kv, group, rule) for s, q, kv in parts], dim=2)
        return mixed.view(heads, tokens, group, channels).transpose(0, 1).reshape(tokens, -1)


class _Span:
    """One request's part of a step. Masks are made once, for all layers."""

    def __init__(self, cache: SharedCache, new: slice) -> None:
        self.positions = cache.positions[new]
        self._cache, self._new = cache, new
        self._masks: dict[int | None, Tensor | None] = {}

    def attend(self, layer: int, rows: Tensor, new: Tensor, group: int, rule: Rule) -> Tensor:
        slots = self._cache.slots[layer]
        slots.narrow(2, self._new.start, new.shape[2]).copy_(new)
        if rule.window not in self._masks:
            self._masks[rule.window] = self._mask(rule.window, group)
        keys, values = slots.narrow(2, 0, self._new.stop).chunk(2)
        mask = self._masks[rule.window]
        if rule.softcap is None:
            return scaled_dot_product_attention(rows, keys, values, mask, scale=rule.scale)
        scores = (rows @ keys.mT).mul_(rule.scale / rule.softcap).tanh_().mul_(rule.softcap)
        return (scores if mask is None else scores.add_(mask)).softmax(dim=-1) @ values

    def _mask(self, window: int | None, group: int) -> Tensor | None:
        end = self._new.stop
        if len(self.positions) == 1 and (window is None or end <= window):
            return None
        owners = self._cache.owners[:end]
        distance = self.positions[:, None] - self._cache.positions[:end]
        visible = (distance >= 0) & ((owners == _PROMPT) | (owners == owners[self._new, None]))
        if window is not None:
            visible &= distance < window
        # CUDA's attention would copy a mask with unaligned rows, in every layer.
        aligned = pad(visible, (0, -end % _MASK_ALIGNMENT))
        mask = torch.where(aligned, 0.0, -math.inf).to(self._cache.slots[0].dtype)
        return mask.repeat_interleave(group, dim=0)[:, :end]
