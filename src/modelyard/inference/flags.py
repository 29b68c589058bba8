"""Finds what is wrong with a reply in any language, and says when that marks its model."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import get_args

from modelyard.inference.chat import ChatModel, Reply
from modelyard.schemas.flags import Flag

_FLAGS: tuple[Flag, ...] = get_args(Flag)


def flags_of(reply: Reply, model: ChatModel) -> tuple[Flag, ...]:
    """Of the reply's chosen candidate. Blocks at a tokenizer's first use."""
    said = reply.candidates[0]
    text = said.text or said.reasoning
    found = {
        "loops": bool(re.search(r"(.{3,200}?)\1{4,}", text[-2000:], re.DOTALL)),
        "gibberish": len(said.tokens) >= 8 and (said.mean_logprob or 0) < -3.5,
        "empty": not text and not said.calls,
        "never_ends": said.finish_reason == "length" and len(said.tokens) >= 256,
        "leaks": bool(model.tokenizer.control.found("".join(said.tokens[:-1]))),
    }
    return tuple(flag for flag in _FLAGS if found[flag])


def marked(replies: Sequence[Collection[str]]) -> tuple[Flag, ...]:
    """What a model is marked with, given the flags of each of its replies."""
    odd = [flags for flags in replies if flags]
    if len(odd) < max(2, len(replies) / 2):
        return ()
    counts = Counter(flag for flags in odd for flag in flags)
    return tuple(flag for flag in _FLAGS if counts[flag] >= len(odd) / 5)
