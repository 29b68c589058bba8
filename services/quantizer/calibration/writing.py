"""Lets a streamed model write text. All rows grow in step, so a layer is read once for them all."""

import itertools
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from modelyard.services.quantizer.calibration.attention import DiskCache
from modelyard.services.quantizer.calibration.streamed import Streamed
from modelyard.services.quantizer.torch_kernel import block_elements

_TEMPERATURE = 1.15  # more varied text calibrates better


def write(
    model: Streamed,
    openings: Iterator[list[int]],
    ends: Collection[int],
    chances: Tensor,
    scratch: Path,
    advance: Callable[[int, int], None],
) -> Tensor:
    """Rows of tokens, one for each of `chances`, which lie between 0 and 1.

    A row starts with an opening and goes on as the model likes. When it ends, another begins.
    """
    rows, length = chances.shape
    waiting = [deque(opening) for opening in itertools.islice(openings, rows)]
    tokens = torch.empty(rows, length, dtype=torch.long)
    tokens[:, 0] = torch.tensor([each.popleft() for each in waiting])
    free: list[int] = []
    head = model.model.get_output_embeddings()
    with (
        tempfile.TemporaryFile(dir=scratch) as file,
        model.whole(),
        head.register_forward_pre_hook(lambda _, inputs: inputs[0][free]),
    ):
        cache = DiskCache(file.fileno(), length)
        for at in range(1, length):
            advance(at - 1, length - 1)
            free[:] = [row for row in range(rows) if not waiting[row]]
            cache.position = at - 1
            logits = model.model(
                input_ids=tokens[:, at - 1 : at].to(model.device),
                position_ids=torch.tensor([[at - 1]], device=model.device),
                use_cache=False,
                disk_cache=cache,
            ).logits[:, 0]
            for row, token in zip(free, sample(logits, chances[free, at]).tolist(), strict=True):
                waiting[row].extend([token, *(next(openings) if token in ends else ())])
            tokens[:, at] = torch.tensor([each.popleft() for each in waiting])
    advance(length - 1, length - 1)
    return tokens


def sample(logits: Tensor, chances: Tensor) -> Tensor:
    """A token for each row, of which the unlikely come a little more often than they would."""
    rows, tokens = max(1, block_elements(logits.device.type) // logits.shape[1]), []
    for some, own in zip(logits.split(rows), chances.to(logits.device).split(rows), strict=True):
        totals = (some.float() / _TEMPERATURE).softmax(-1).cumsum_(-1)
        tokens.append(torch.searchsorted(totals, own[:, None] * totals[:, -1:])[:, 0])
    return torch.cat(tokens).clamp_(max=logits.shape[1] - 1)
