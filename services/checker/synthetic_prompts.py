"""Prompts of an exact length that open differently, so that no prefix cache can serve them."""

import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import cycle, islice

# Common enough to be one token each in nearly every vocabulary.
_WORDS = """
time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work number night point home water
room mother area money story fact month lot right study book eye job word business issue side kind
head house service friend father power hour game line end member law car city name team minute idea
body back parent face level office door health person art history party result change morning reason
research girl moment air teacher force foot boy age policy music market sense plan college interest
road paper space ground form event matter center table court street image phone picture piece land
""".split()  # noqa: SIM905 (a list would take a line for each word)
_FILLER = "a"
_FIRST_GUESS_WORDS = 4
_GUESSES = 6


def token_prompts(vocabulary: Sequence[int], length: int) -> Iterator[list[int]]:
    """Random tokens. No first token comes again until all the others have had their turn."""
    chance = random.Random()  # unseeded, since the server may remember an earlier run
    for first in cycle(chance.sample(vocabulary, len(vocabulary))):
        yield [first, *chance.choices(vocabulary, k=length - 1)]


async def text_prompts(count: Callable[[str], Awaitable[int | None]], length: int) -> Iterator[str]:
    """The same words in ever new orders, so every prompt has as many tokens as the first.

    `count` gives the tokens that the server sees in a text, or None if it does not say.
    """
    words, fitting = min(_FIRST_GUESS_WORDS, length), (1, 0)
    for _ in range(_GUESSES):
        tokens = await count(next(_shuffled(words, 0)))
        if not tokens:
            return _shuffled(length, 0)
        if tokens <= length:
            fitting = words, length - tokens
        # From below, since a prompt that is too long may not fit the server's context.
        share = (length - tokens) / tokens * (0.5 if tokens * 4 < length else 1)
        if tokens == length or not (more := int(words * share) - (tokens > length)):
            break
        words = max(1, words + more)
    return _shuffled(*fitting)


def _shuffled(words: int, fillers: int) -> Iterator[str]:
    chance = random.Random()
    chosen = [*islice(cycle(_WORDS), words), *[_FILLER] * fillers]
    while True:
        yield " " + " ".join(chance.sample(chosen, len(chosen)))
