"""The rows of a CSV or TSV file, each with the line on which it starts."""

import contextlib
import csv
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from modelyard.documents import lines_of, snake, unique_keys
from modelyard.documents.turns import is_conversation, unpacked

_SEPARATORS = ",\t;|"


class Header(NamedTuple):
    line: int
    separator: str
    columns: list[str]
    known: list[str]
    """Those that have one of the names."""


def find_header(text: str, names: Collection[str], within: int) -> Header | None:
    """The first of some lines that has a column with one of the names, if only titles precede it.

    Below a line that is as wide, such a name is a row's cell, as `user` is under `role`.
    """
    widest = dict.fromkeys(_SEPARATORS, 1)
    for line, written in enumerate(islice(lines_of(text[:65_536]), within), start=1):
        for separator in _SEPARATORS:
            columns = _names(next(csv.reader([written], delimiter=separator)))
            width = sum(map(bool, columns))
            if known := [name for name in columns if name in names]:
                header = Header(line, separator, columns, known)
                return None if 1 < width <= widest[separator] else header
            widest[separator] = max(widest[separator], width)
    return None


def table_rows(text: str, header: Header, notes: list[str]) -> Iterator[tuple[int, Any]]:
    lines = lines_of(text)
    *above, _ = islice(lines, header.line)
    if any(line.strip(f" \n{_SEPARATORS}") for line in above):
        notes.append(f"What stands above the header, in line {header.line}, was left out.")
    names = [name or f"column_{at}" for at, name in enumerate(header.columns, start=1)]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line
    try:
        unique_keys(zip(names, names, strict=True))
        line += 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(
                    f"there are {len(cells)} cells, and the header has {len(names)}. Put a cell "
                    f"that holds {header.separator!r} in double quotes"
                )
            if any(map(str.strip, cells)) and not _repeats(header, cells):
                # Not padded to the header, which may be far wider than the rows.
                given = zip(names, map(_cell, cells), strict=False)
                yield line, dict.fromkeys(header.known) | dict(given)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"in line {line}, a quoted cell does not end where it should ({error}). Put the whole "
            "cell in double quotes, and double each quote within it"
        ) from error
    except ValueError as error:
        raise ValueError(f"in line {line}, {error}") from error


def _names(cells: list[str]) -> list[str]:
    return [snake(cell.strip(' "\ufeff')) for cell in cells]


def _repeats(header: Header, cells: list[str]) -> bool:
    """Files that were joined keep their headers."""
    return all(len(cell) < 100 for cell in cells) and _names(cells) == header.columns


def _cell(text: str) -> Any:
    with contextlib.suppress(ValueError):
        if text.startswith("[") and is_conversation(messages := unpacked("it", text)):
            return messages
    return text.strip()
