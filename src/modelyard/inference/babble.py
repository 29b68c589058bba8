"""Tells loops and gibberish from text, with no list of any language's words."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate

from modelyard.inference.samples import Candidate
from modelyard.inference.tokenizer import ChatTokenizer

_LOOP = re.compile(r"(.{1,400}?)\1{2,}", re.DOTALL)
_LOOKED_AT = 2000  # characters at the end, where a loop is if there is one
_SHORTEST_LOOP, _LONG_LOOP = 16, 300
_STUCK_TOKENS = 12

_NOT_TEXT = re.compile(r"\ufffd+|[\0-\x08\x0b\x0e-\x1f\x7f]|[a-z]{16}")
_NOT_ASCII = re.compile(r"[^!-~]")
_BREAKS_OF_VERSE = 1 / 8
_GIBBERISH = 1.5


def loops(said: Candidate) -> bool:
    """Whether much of it is one stretch over and over, or the same few words."""
    is_cut, text = said.finish_reason == "length", said.text[-_LOOKED_AT:]
    last = said.tokens[-_STUCK_TOKENS:]  # unlike the text, they keep the white space at the end
    if is_cut and len(last) == _STUCK_TOKENS and len(set(last)) <= 2 and all(map(_is_plain, last)):
        return True
    enough = max(_SHORTEST_LOOP, min(len(text) / 2, _LONG_LOOP))
    for found in _LOOP.finditer(text):
        # A rule, a drawing or a matrix repeats itself too, but has no words and comes to an end.
        is_endless = is_cut and found[1].startswith(text[found.end() :])
        has_words = 3 * sum(map(str.isalpha, found[1])) >= len(found[1])
        if len(found[0]) >= enough and (has_words or is_endless or found[0] == text):
            return True
    # What has brackets or quotes about it is no word, which spares code and JSON.
    words = [word.strip(".,!?").casefold() for word in text.split()]
    return 2 * _said_again(words, str.isalpha, within=8) >= len(words) + 6


def is_gibberish(said: Candidate, tokenizer: ChatTokenizer) -> bool:
    """The signs add up, as each alone is also seen in sound replies.

    The weights are fitted on the benchmark's replies. What is added to a count keeps a few tokens
    from weighing as much as many.
    """
    count = len(said.tokens) or len(tokenizer.encode(said.text))
    doubt = -(said.mean_top_logprob or 0) * count / (count + 1)
    # A sound model that repeats itself or breaks many lines follows a pattern, and is sure of it.
    echoes = _said_again(said.tokens, _is_plain, within=4) / (count + 8)
    breaks = sum(token.isspace() and token != " " for token in said.tokens) / (count + 2)
    doubt *= 1 + 2.3 * echoes + 7.7 * max(0, breaks - _BREAKS_OF_VERSE)
    oddities = 4 * _odd_splits(said, tokenizer) + 11.5 * len(_NOT_TEXT.findall(said.text))
    return doubt + oddities / (count + 8) >= _GIBBERISH


def _is_plain(token: str) -> bool:
    """Tokens that are parts of characters are all spelled alike."""
    return bool(token) and token.isascii()


def _said_again(items: Sequence[str], counts: Callable[[str], bool], *, within: int) -> int:
    return sum(counts(it) and it in items[max(0, at - within) : at] for at, it in enumerate(items))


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
