"""Bounds a JSON text before it is parsed, since a value takes far more memory than its bytes."""

import re
from itertools import accumulate, islice

DEEPEST = 32

# The closing quote is optional, or each quote inside an unclosed string would start a new search.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(r"[\[\]{}]")


def check_extent(text: str, most_values: int, deepest: int = DEEPEST) -> None:
    """Raises ValueError with a clause that begins with "it"."""
    bare, strings = _STRING.subn("", text, count=2 * most_values)
    if strings == 2 * most_values or sum(map(bare.count, ",[{")) > most_values:
        raise ValueError(f"it holds more than {most_values:,} values")
    brackets = islice(_BRACKET.finditer(bare), 2 * most_values)
    if deepest + 1 in accumulate(1 if bracket[0] in "[{" else -1 for bracket in brackets):
        raise ValueError(f"it is nested more than {deepest} deep")
