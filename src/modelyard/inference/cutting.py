"""Finds how much of a conversation fits a budget of tokens, in few tries."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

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


def size(messages: Sequence[Said]) -> int:
    """About how many characters they take in a prompt."""
    total = 0
    for said in messages:
        texts = len(said.get("content") or ""), len(said.get("reasoning_content") or "")
        total += _HEADER_CHARACTERS + max(texts)
        if calls := said.get("tool_calls"):
            total += len(str(calls))
    return total


class Kept(NamedTuple):
    """The end of a history: some whole groups, and some characters of the message before them."""

    whole: int
    characters: int

    def of(self, groups: list[list[Said]]) -> list[Said]:
        oldest = [ending(groups[-self.whole - 1][0], self.characters)] if self.characters else []
        return oldest + [said for group in groups[-self.whole :] for said in group]


def recent_history(
    tokens: Callable[[Kept], int], groups: list[list[Said]], budget: int, *, by_message: bool
) -> Kept:
    """As much of the history's end as fits. Its last group is known to."""
    # From the history's end to the start of each group.
    starts = list(accumulate(map(size, reversed(groups))))

    def keeping(characters: int) -> Kept:
        older = bisect_left(starts, characters)
        if characters == starts[older]:
            return Kept(older + 1, 0)
        first, *results = groups[-older - 1]
        if by_message or results or first.get("tool_calls") or first["role"] == "tool":
            return Kept(older, 0)
        return Kept(older, max(0, characters - starts[older - 1] - _HEADER_CHARACTERS))

    # Filling the last few tokens with part of the oldest message would double the tries.
    slack = 0 if by_message else budget // 64
    characters = most_that_fits(
        lambda each: tokens(keeping(each)), starts[0], starts[-1], budget, slack
    )
    characters = characters or starts[0]
    # Half a word can take more tokens than all of it, so the whole message may fit after all.
    start = starts[bisect_left(starts, characters)]
    if not slack and start - characters < _WORD_CHARACTERS and tokens(keeping(start)) <= budget:
        characters = start
    return keeping(characters)


def most_that_fits(
    tokens: Callable[[int], int], least: int, most: int, budget: int, slack: int = 0
) -> int | None:
    """The most characters, from `least` to `most`, whose prompt fits; None if not even `least`.

    Tokens grow almost in step with characters, so interpolation needs only a few tries, and never
    tokenizes much more than what fits. It stops at `slack` tokens short of the budget.
    """
    low, high = least, min(most, least + budget * CHARACTERS_PER_TOKEN)
    while tokens(high) <= budget:
        if high == most:
            return most
        low, high = high, min(most, high * 2)
    if tokens(low) > budget:
        return None
    halve, aim = False, budget + 0.5 - slack / 2
    while high - low > 1 and tokens(low) < budget - slack:
        span = high - low
        share = 0.5 if halve else (aim - tokens(low)) / (tokens(high) - tokens(low))
        guess = low + min(span - 1, max(1, round(span * share)))
        low, high = (guess, high) if tokens(guess) <= budget else (low, guess)
        # Interpolation crawls at a step, such as a message's header, where halving does not.
        halve = not halve and high - low > span / 2 and span < budget
    return low
