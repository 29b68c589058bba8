"""Tells loops and gibberish from text, with no list of any language's words."""

import re
from itertools import accumulate

from modelyard.inference.samples import Candidate
from modelyard.inference.tokenizer import ChatTokenizer

_LOOP = re.compile(r"(.{1,400}?)\1{2,}", re.DOTALL)
_LOOKED_AT = 2000  # characters at the end, where a loop is if there is one
_SHORTEST_LOOP, _LONG_LOOP = 16, 300
_RECENT_WORDS = 8
_STUTTER = 0.5
_BLANK = 0.75

_NOT_TEXT = re.compile(r"\ufffd+|[\0-\x08\x0b\x0e-\x1f\x7f]|[A-Za-z]{24}")
_NOT_ASCII = re.compile(r"[^!-~]")
_GIBBERISH = 1.55


def loops(said: Candidate) -> bool:
    """Whether much of it is one stretch over and over, or the same few words."""
    is_cut = said.finish_reason == "length"
    # The text has lost the white space at its end, which may have been most of the reply.
    if sum(map(str.isspace, said.tokens)) >= max(_SHORTEST_LOOP, _BLANK * len(said.tokens)):
        return True
    text = said.text[-_LOOKED_AT:]
    enough = max(_SHORTEST_LOOP, min(len(text) / 2, _LONG_LOOP))
    for found in _LOOP.finditer(text):
        # A rule, a drawing or a matrix repeats itself too, but has no words and comes to an end.
        is_endless = is_cut and found[1].startswith(text[found.end() :])
        has_words = 3 * sum(map(str.isalpha, found[1])) >= len(found[1])
        if len(found[0]) >= enough and (has_words or is_endless or found[0] == text):
            return True
    return _stutter(text) >= _STUTTER


def is_gibberish(said: Candidate, tokenizer: ChatTokenizer) -> bool:
    """The signs add up, as each alone is also seen in sound replies. The weights are fitted."""
    count = len(said.tokens) or len(tokenizer.encode(said.text))
    # The added counts keep a few tokens from weighing as much as many.
    doubt = -(said.mean_top_logprob or 0) * count / (count + 1)
    oddities = 15 * _odd_splits(said, tokenizer) + 12 * len(_NOT_TEXT.findall(said.text))
    return doubt + 2 * _stutter(said.text) + oddities / (count + 8) >= _GIBBERISH


def _stutter(text: str) -> float:
    """The share of words that were just said. What has brackets or quotes about it is no word."""
    words = [word.strip(".,!?").casefold() for word in text.split()]
    again = sum(
        word.isalpha() and word in words[max(0, at - _RECENT_WORDS) : at]
        for at, word in enumerate(words)
    )
    return again / (len(words) + 6)


def _odd_splits(said: Candidate, tokenizer: ChatTokenizer) -> int:
    """How often it ends a token where its tokenizer would not, which no training text does.

    Places are counted in visible ASCII, as servers differ in how they spell a token's other bytes.
    """
    text = _NOT_ASCII.sub("", said.text)
    written = [_NOT_ASCII.sub("", token) for token in said.tokens]
    if not "".join(written).startswith(text):
        return 0
    odd = {end for end in accumulate(map(len, written)) if 0 < end < len(text)}
    for lead in " \n":  # either may have come before the first word
        usual = (tokenizer.decode([id_]) for id_ in tokenizer.encode(lead + said.text))
        odd -= set(accumulate(len(_NOT_ASCII.sub("", token)) for token in usual))
    return len(odd)
