"""Picks each row's next token, with vLLM's definition and order of the parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5
_NUCLEUS_GUESS = 512


@dataclass(frozen=True)
class Sampling:
    """The parameters that shape a distribution. Rows that share them are sampled together."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def penalize(
    logits: Tensor,
    prompt: Sequence[int],
    replies: Sequence[Sequence[int]],
    *,
    repetition: float,
    frequency: float,
    presence: float,
) -> None:
    """Apply the penalties in place. Each row has one reply, and all replies are equally long."""
    said = torch.tensor(replies, dtype=torch.long, device=logits.device)
    if repetition != 1:
        given = torch.tensor(prompt, device=logits.device).expand(len(logits), -1)
        seen = torch.cat([given, said], dim=1)
        old = logits.gather(1, seen)
        factor = min(max(repetition, 1e-9), 1e9)  # keeps float32 finite
        logits.scatter_(1, seen, torch.where(old > 0, old / factor, old * factor))
    if frequency or presence:
        once = logits.new_ones(said.shape)
        counts = torch.zeros_like(logits).scatter_add_(1, said, once).gather(1, said)
        logits.scatter_(1, said, logits.gather(1, said) - frequency * counts - presence)


def sample(logits: Tensor, sampling: Sampling, generators: Sequence[torch.Generator]) -> Tensor:
    """Draw a token for each row of `logits`, from that row's own generator.

    The draw adds Gumbel noise by token id and takes the largest. Unlike a walk along the
    cumulative distribution, that is not upset by the rounding that differs between batches.
    """
    if sampling.temperature < _GREEDY_BELOW:
        return logits.argmax(dim=1)
    uniform = torch.empty_like(logits)
    for row, generator in zip(uniform, generators, strict=True):
        row.uniform_(generator=generator)
    scores, ids = candidates(logits, sampling)
    uniform = uniform.gather(1, ids) if ids is not None else uniform
    winners = (scores - uniform.clamp_(min=1e-20).log_().neg_().log_()).argmax(dim=1)
    return winners if ids is None else ids.gather(1, winners[:, None])[:, 0]


def candidates(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """Return the scores left by temperature, min-p, top-k and top-p, in that order.

    With them come their token ids, or None if the scores are still in the vocabulary's order.
    """
    ids = None
    if 0 < sampling.top_k < logits.shape[1]:  # the order is kept by all else, so this can go first
        logits, ids = logits.topk(sampling.top_k)
    scores = (logits - logits.amax(dim=1, keepdim=True)).div_(min(sampling.temperature, 1e9))
    if sampling.min_p > 0:
        scores.masked_fill_(scores < math.log(sampling.min_p), -math.inf)
    if sampling.top_p < 1:
        total = scores.logsumexp(dim=1, keepdim=True)
        if ids is None:
            scores, ids = _sort_enough(scores, total, sampling.top_p)
        mass = (scores - total).exp_().cumsum(dim=1)
        scores[:, 1:].masked_fill_(mass[:, :-1] >= sampling.top_p, -math.inf)
    return scores, ids


def _sort_enough(scores: Tensor, total: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Sort only the best scores if they hold the nucleus: a full sort takes milliseconds a row."""
    best, ids = scores.topk(min(_NUCLEUS_GUESS, scores.shape[1]))
    if bool(((best - total).exp_().sum(dim=1) >= top_p).all()):
        return best, ids
    best, ids = scores.sort(descending=True)
    return best, ids
