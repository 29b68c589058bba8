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

FLAG_CURES: dict[str, str] = {
    "loops": "Try an earlier checkpoint, a higher temperature or a repetition_penalty.",
    "gibberish": "Check that training did not diverge and that the tokenizer is the model's own, "
    "or try a lower temperature or the scheme `none`.",
    "empty": "Check that the formatter or chat template suits the model, and that its replies do "
    "not open with one of the stopping_words.",
    "never_ends": "Check that its training text had the token that ends a turn, or raise "
    "max_output_tokens.",
    "leaks": "Check that the formatter or chat template is the one that it was trained with, or "
    "add what leaks to the stopping_words.",
}


def flags_in_words(flags: Iterable[str]) -> str:
    """A later release's flag goes by its own name."""
    return ", ".join(FLAG_WORDS.get(flag, flag) for flag in flags)
