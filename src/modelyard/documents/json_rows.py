"""The rows of a JSON or JSON Lines file, each with the line on which it starts."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from copy import copy
from itertools import islice
from typing import Any, TypeVar

from modelyard.documents import snake, snake_keys, unique_keys
from modelyard.documents.turns import is_conversation

T = TypeVar("T")

MOST_ROWS = 500_000
COMMENT = r"(?:#|//).*+"

# Files that were joined keep their byte order marks.
_BETWEEN = re.compile(rf"[\s,\ufeff]*+((?:{COMMENT}[\s,\ufeff]*+)*+)")
_HEADER = {"version", "about"}
_LISTS_OF_ROWS = ("conversations", "data", "examples", "instances", "items", "prompts", "rows")


class JsonCursor:
    """Reads one value after another, and knows its line."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self.line = text, 0, 1
        self.comment: int | None = None
        """The line of the first that has been passed over."""
        self._decoder = json.JSONDecoder(object_pairs_hook=unique_keys)

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end."""
        between = _BETWEEN.match(self._text, self._at)
        assert between is not None
        if between.end(1) > between.start(1) and self.comment is None:
            self.comment = self.line + self._text.count("\n", self._at, between.start(1))
        self._move(between.end())
        return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"in line {self.line}, the JSON is broken: {error.msg.removesuffix(' at')} at "
                f"line {error.lineno}, column {error.colno}"
            ) from error
        except RecursionError as error:
            raise ValueError(f"in line {self.line}, the JSON is nested too deeply") from error
        except ValueError as error:
            raise ValueError(f"in line {self.line}, {error}") from error
        self._move(end)
        return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """Those of the array that comes next."""
        self._move(self._at + 1)
        while self.peek() != "]":
            yield self.line, self.value()
        self._move(self._at + 1)

    def enter(self, key: str) -> None:
        """Goes to a value of the object that comes next, which must be sound and have the key."""
        self._move(self._at + 1)
        while self.peek():
            name = self.value()
            self._move(self._text.index(":", self._at) + 1)
            self.peek()
            if name == key:
                return
            self.value()

    def _move(self, to: int) -> None:
        self._at, self.line = to, self.line + self._text.count("\n", self._at, to)


def json_rows(text: str, names: Collection[str], notes: list[str]) -> Iterator[tuple[int, Any]]:
    """From values one after another, from arrays, and from an object that holds such an array.

    An object that has another field with one of the names is a row itself.
    """
    cursor = JsonCursor(text)
    while first := cursor.peek():
        start = copy(cursor)
        if first == "[":
            items = within_limit(cursor.items())
            values = [value for _, value in items]
            yield from [(start.line, values)] if is_conversation(values) else items
        elif key := _key_of_rows(value := cursor.value(), names):
            if others := [name for name in value if name != key and name not in _HEADER]:
                notes.append(f"Only `{key}` was read, and not `{'`, `'.join(others)}`.")
            start.enter(key)
            yield from start.items()
        else:
            yield start.line, value
    if cursor.comment:
        notes.append(f"Comments were left out, the first in line {cursor.comment}.")


def within_limit(rows: Iterable[T]) -> list[T]:
    """Counted before any is examined, which takes ten times as long."""
    if len(found := list(islice(rows, MOST_ROWS + 1))) > MOST_ROWS:
        raise ValueError(f"it has more than {MOST_ROWS:,} rows. Give a sample of them")
    return found


def is_header(value: Any) -> bool:
    """Whether it is the first row of a file of modelyard's own, which says what the file is."""
    fields = snake_keys(value) if isinstance(value, dict) and len(value) <= len(_HEADER) else {}
    if "version" not in fields or not fields.keys() <= _HEADER:
        return False
    if fields["version"] not in (1, "1"):
        raise ValueError(f"it has version {fields['version']!r}, and only 1 is known")
    return True


def _key_of_rows(value: Any, names: Collection[str]) -> str | None:
    for key, rows in value.items() if isinstance(value, dict) else ():
        if snake(key) in _LISTS_OF_ROWS and rows and isinstance(rows, list):
            are_rows = isinstance(rows[0], dict) or is_conversation(rows[0])
            if snake(key) == "prompts" or (are_rows and not is_conversation(rows)):
                return None if any(snake(it) in names for it in value if it != key) else str(key)
    return None
