"""Prints results for people and for programs. Whatever a user or a model wrote stays text."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

    from modelyard.schemas.record import Record

_MOST_FOLDED = 200  # rich takes about a millisecond a row
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Without the characters that would steer a terminal."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", str(text))


def status_in_words(record: "Record") -> str:
    return record.status + ", asleep" * record.is_asleep


def say(text: str) -> None:
    """A line of progress or advice, on stderr."""
    sys.stderr.write(printable(text) + "\n")


class Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def show(text: str) -> None:
    sys.stdout.write(printable(text) + "\n")
    sys.stdout.flush()


def show_json(value: Any, *, one_line: bool = False) -> None:
    show(json.dumps(value, indent=None if one_line else 2))


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    # A pipe has no width, so nothing is folded that a program might search for.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def show_table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """A table with headers, or else one of labels and values."""
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    lines = (
        _aligned([headers, *cells])
        if headers and len(cells) > _MOST_FOLDED
        else _folded(headers, cells)
    )
    sys.stdout.writelines(line.rstrip() + "\n" for line in lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]


def _folded(headers: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> list[str]:
    from rich.table import Table

    table = Table(box=None, show_header=headers is not None, pad_edge=False)
    for index, header in enumerate(headers or ("", "")):
        style = "bold" if headers is None and index == 0 else None
        table.add_column(header, style=style, overflow="fold")
    for row in rows:
        table.add_row(*row)
    screen = console()
    with screen.capture() as capture:
        screen.print(table)
    return capture.get().splitlines()
