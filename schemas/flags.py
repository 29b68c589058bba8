"""What can be wrong with a reply, whatever was asked."""

from collections.abc import Iterable
from typing import Literal

Flag = Literal["loops", "gibberish", "empty", "never_ends", "leaks"]

FLAG_WORDS: dict[str, str] = {
    "loops": "repetition loops",
    "gibberish": "gibberish",
    "empty": "empty replies",
    "never_ends": "replies that never end",
    "leaks": "leaked special tokens or role names",
}
"""Each is a noun, to stand in a table or after "flagged for"."""


def flags_in_words(flags: Iterable[str]) -> str:
    """A later release's flag goes by its own name."""
    return ", ".join(FLAG_WORDS.get(flag, flag) for flag in flags)
