"""Turns logits into the log-probabilities that a request asked for, and spells their tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modelyard.services.predictor.protocol import Logprobs
from modelyard.services.predictor.text import Detokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def score(tokens: Sequence[int], logits: Tensor, best: int) -> list[dict[int, float]]:
    """For each row, the log-probabilities of the `best` likeliest tokens and then of its own."""
    logprobs = logits.log_softmax(dim=1)
    ids = torch.tensor(tokens, dtype=torch.long, device=logits.device)[:, None]
    if best := min(best, logits.shape[1]):
        ids = torch.cat([logprobs.topk(best).indices, ids], dim=1)
    values = logprobs.gather(1, ids).nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)
    rows = zip(ids.tolist(), values.tolist(), strict=True)
    return [dict(zip(*row, strict=True)) for row in rows]


def describe(
    token: int, scores: dict[int, float], speller: Detokenizer | None, before: Logprobs | None
) -> Logprobs:
    """With no `speller`, tokens go by their ids. A prompt's first token has no `scores`."""
    texts = {id_: speller.spell(id_) if speller else f"token_id:{id_}" for id_ in {token, *scores}}
    top: dict[str, float] = {}
    for id_, value in scores.items():  # best first, since parts of characters are all spelt alike
        top.setdefault(texts[id_], value)
    offset = before.offset + len(before.token) if before else 0
    return Logprobs(texts[token], scores.get(token), top or None, offset)
