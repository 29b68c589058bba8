"""Finds how much of a conversation fits a budget of tokens, in few tries."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

from modelyard.inference.messages import Said

CHARACTERS_PER_TOKEN = 4  # only the search's first guess
_HEADER_CHARACTERS = 24  # likewise, for what a template puts around a message
_WORD_CHARACTERS = 32
_TEXTS = ("content", "reasoning_content")


def exchanges(messages: Sequence[Said]) -> list[list[Said]]:
    """Each message alone, but for tool results, which stay with their call."""
    groups: list[list[Said]] = []
    for said in messages:
        if said["role"] == "tool" and groups:
            groups[-1].append(said)
        else:
            groups.append([said])
    return groups


def longest_text(messages: Sequence[Said]) -> int:
    return max((len(said.get(key) or "") for said in messages for key in _TEXTS), default=0)


def ending(said: Said, characters: int) -> Said:
    return {**said, **{key: said[key][-characters:] for key in _TEXTS if said.get(key)}}


def recent_history(
    tokens: Callable[[list[Said]], int], groups: list[list[Said]], budget: int, *, by_message: bool
) -> list[Said]:
    """As much of the history's end as fits. Its last group is known to."""
    # From the history's end to the start of each group, in characters, headers included.
    starts = list(accumulate(map(_size, reversed(groups))))

    def keeping(characters: int) -> tuple[int, int]:
        """How many groups are whole, and how many characters of the one before them stay."""
        older = bisect_left(starts, characters)
        if characters == starts[older]:
            return older + 1, 0
        first, *results = groups[-older - 1]
        if by_message or results or first.get("tool_calls"):
            return older, 0
        return older, max(0, characters - starts[older - 1] - _HEADER_CHARACTERS)

    def messages(whole: int, part: int) -> list[Said]:
        oldest = [ending(groups[-whole - 1][0], part)] if part else []
        return oldest + [said for group in groups[-whole:] for said in group]

    @cache
    def measure(kept: tuple[int, int]) -> int:
        return tokens(messages(*kept))

    characters = most_that_fits(lambda each: measure(keeping(each)), starts[0], starts[-1], budget)
    characters = characters or starts[0]
    # Half a word can take more tokens than all of it, so the whole message may fit after all.
    start = starts[bisect_left(starts, characters)]
    if start - characters < _WORD_CHARACTERS and measure(keeping(start)) <= budget:
        characters = start
    return messages(*keeping(characters))


def most_that_fits(tokens: Callable[[int], int], least: int, most: int, budget: int) -> int | None:
    """The most characters, from `least` to `most`, whose prompt fits; None if not even `least`.

    Tokens grow almost in step with characters, so interpolation needs only a few tries, and never
    tokenizes much more than what fits.
    """
    low, high = least, min(most, least + budget * CHARACTERS_PER_TOKEN)
    while tokens(high) <= budget:
        if high == most:
            return most
        low, high = high, min(most, high * 2)
    if tokens(low) > budget:
        return None
    halve = False
    while high - low > 1 and tokens(low) < budget:
        span = high - low
        share = 0.5 if halve else (budget + 0.5 - tokens(low)) / (tokens(high) - tokens(low))
        guess = low + min(span - 1, max(1, round(span * share)))
        low, high = (guess, high) if tokens(guess) <= budget else (low, guess)
        # Interpolation crawls at a step, such as a message's header, where halving does not.
        halve = not halve and high - low > span / 2
    return low


def _size(group: list[Said]) -> int:
    return sum(
        _HEADER_CHARACTERS + longest_text([said]) + len(str(said.get("tool_calls") or ""))
        for said in group
    )
