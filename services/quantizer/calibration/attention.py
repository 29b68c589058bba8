"""The attention that a streamed model runs with, and a cache for it that lies on disk."""

import os
from typing import Any

import torch
from torch import Tensor

from modelyard.services.quantizer.sources import write_at

_CACHED = torch.bfloat16
_GROWTH = 16  # tokens at a time, since oneDNN keeps a kernel in memory for every shape


class DiskCache:
    """The keys and values of rows that grow in step, since in memory they would grow with depth."""

    def __init__(self, descriptor: int, length: int) -> None:
        self._descriptor, self._length = descriptor, length
        self._buffer = torch.empty(0)
        self.position = 0

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add one token's, and return all so far, then some zeros: [row, head, token, channel]."""
        new = torch.cat([key, value], dim=2).to("cpu", _CACHED)
        if not len(self._buffer):
            self._buffer = new.new_zeros(self._length, *new.shape)
        self._buffer[self.position] = new
        stored = self._buffer.view(torch.uint8).flatten(1).numpy()
        start = layer * stored.nbytes
        if self.position:
            os.preadv(self._descriptor, [stored[: self.position].data], start)
        write_at(self._descriptor, stored[self.position].data, start + self.position * new.nbytes)
        known = self._buffer[: (self.position // _GROWTH + 1) * _GROWTH].to(key)
        keys, values = known.permute(3, 1, 2, 0, 4)
        return keys, values


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    disk_cache: DiskCache | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface, for whole rows or for one new token of each."""
    first = disk_cache.position if disk_cache else 0
    if disk_cache:
        key, value = disk_cache.extend(module.layer_idx, key, value)
    (rows, heads, new, channels), known = query.shape, key.shape[2]
    scaling, window = scaling or channels**-0.5, module.config.windows[module.layer_idx] or known
    query, key = query.to(value.dtype), key.to(value.dtype)
    query = query.reshape(rows, key.shape[1], -1, channels)  # heads that share keys read them once
    # On a CPU in bfloat16, this is twice as fast as torch's fused attention.
    scores = query * scaling @ key.contiguous().mT
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    positions = torch.arange(known, device=key.device)
    ages = positions[first : first + new, None] - positions
    mask = torch.where((ages < 0) | (ages >= window), -torch.inf, 0)
    scores.view(-1, new, known).add_(mask.to(scores.dtype))
    mixed = scores.softmax(-1) @ value.contiguous()
    return mixed.reshape(rows, heads, new, -1).transpose(1, 2).contiguous(), None
