"""Finds the models and the verdict in each row of a CSV, JSON Lines or JSON file of battles."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from pydantic_core import from_json

Cells = tuple[Any, ...]
"""model_a and model_b, then either the winner or its three one-hot columns."""
Rows = Iterator[tuple[int, Cells]]

_LAYOUTS = (
    ("modela", "modelb", "winner"),
    ("modela", "modelb", "winnermodela", "winnermodelb", "winnertie"),
)
_NEEDED = "model_a, model_b and winner (or winner_model_a, winner_model_b and winner_tie)"
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_LONGEST_CELL = 2**31 - 1  # other columns may hold whole conversations
_BLANK = re.compile(r"\s*")


class BadLineError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line} {problem}")


def plain(text: str) -> str:
    """`Model A`, `model-a` and `modelA` are all `modela`."""
    return re.sub(r"[\W_]", "", text.lower())


def rows(lines: Iterator[str]) -> Rows:
    """Each battle's line number and cells. The content tells the format, whatever the name."""
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    opening = "".join(line[:1000] for line in top).lstrip()
    if next((line.lstrip() for line in top if not _is_remark(line)), "").startswith("{"):
        return _json_lines(chain(top, lines))
    if re.match(r"\[\s*([\[\]{\"\d]|$)", opening):
        return _json_array("".join(chain(top, lines)))
    for above, line in enumerate(top):
        for separator in _SEPARATORS:
            header = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            if places := _places(header, above + 1):
                return _table(chain(top[above + 1 :], lines), above + 1, separator, header, places)
    if not opening:
        raise ValueError("it is empty")
    raise ValueError(f"it has no header with the columns {_NEEDED}. It begins {opening[:60]!r}")


def _places(names: Sequence[str], line: int) -> list[int] | None:
    columns = [plain(name) for name in names]
    layout = next((layout for layout in _LAYOUTS if set(layout) <= set(columns)), None)
    if layout is None:
        return None
    for column in layout:
        if columns.count(column) > 1:
            raise BadLineError(line, f"has {names[columns.index(column)]} twice. Remove one")
    return [columns.index(column) for column in layout]


def _table(
    lines: Iterable[str], above: int, separator: str, header: list[str], places: list[int]
) -> Rows:
    csv.field_size_limit(_LONGEST_CELL)
    # Strict, because a stray quote would otherwise swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    pick, width, line = itemgetter(*places), max(places) + 1, above + 1
    titles = pick(header)
    try:
        for row in reader:
            if len(row) >= width:
                if (cells := pick(row)) != titles:  # files that were joined repeat their header
                    yield line, cells
            elif "".join(row).strip():
                raise BadLineError(line, f"has {len(row)} of the header's {len(header)} cells")
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadLineError(line, f"is not valid CSV ({error}). Check its quotes") from error


def _is_remark(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//"))


def _json_lines(lines: Iterable[str]) -> Rows:
    pick = _picker()
    for line, text in enumerate(lines, 1):
        try:
            battle = from_json(text)
        except (ValueError, TypeError):
            if _is_remark(text):
                continue
            try:
                battle = json.loads(text)  # slower, but takes broken text in other fields
            except ValueError as error:
                problem = "is not valid JSON. Give one battle a line, or one list of battles"
                raise BadLineError(line, problem) from error
        yield line, pick(battle, line)


def _json_array(text: str) -> Rows:
    def skip(place: int) -> int:
        blank = _BLANK.match(text, place)
        return blank.end() if blank else place

    pick, decoder = _picker(), json.JSONDecoder()
    line, counted, place = 1, 0, skip(text.index("[") + 1)
    try:
        while not text.startswith("]", place):
            line, counted = line + text.count("\n", counted, place), place
            battle, place = decoder.raw_decode(text, place)
            yield line, pick(battle, line)
            place = skip(place)
            if text.startswith(",", place):
                place = skip(place + 1)
            elif not text.startswith("]", place):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, place)
        if (end := skip(place + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise BadLineError(error.lineno, f"is not valid JSON ({error.msg})") from error


def _picker() -> Callable[[Any, int], Cells]:
    """Picks the cells from JSON objects, and looks for their keys anew only when those change."""
    getter: Callable[[Any], Cells] = itemgetter("model_a", "model_b", "winner")

    def pick(battle: Any, line: int) -> Cells:
        nonlocal getter
        try:
            return getter(battle)
        except (KeyError, TypeError):
            keys = list(battle) if isinstance(battle, dict) else []
        places = _places(keys, line)
        if places is None:
            raise BadLineError(line, f"should be an object with {_NEEDED}")
        getter = itemgetter(*(keys[place] for place in places))
        return tuple(getter(battle))

    return pick
