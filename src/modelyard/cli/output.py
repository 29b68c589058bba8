"""Prints results for people and for programs. Whatever a user or a model wrote stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Without the characters that would steer a terminal."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", str(text))


def say(text: str) -> None:
    """A line of progress or advice, on stderr."""
    sys.stderr.write(printable(text) + "\n")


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
    screen = console()
    with screen.capture() as capture:
        screen.print(table(headers, rows))
    sys.stdout.writelines(line.rstrip() + "\n" for line in capture.get().splitlines())


def table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> "Table":
    from rich.table import Table

    grid = Table(box=None, show_header=headers is not None, pad_edge=False)
    for index, header in enumerate(headers or ("", "")):
        style = "bold" if headers is None and index == 0 else None
        grid.add_column(header, style=style, overflow="fold")
    for row in rows:
        grid.add_row(*("-" if cell is None else printable(cell) for cell in row))
    return grid
