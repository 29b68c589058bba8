"""Votes as lines of CSV or JSON Lines, in LMArena's columns."""

import csv
import io
import json
import re

from modelyard.schemas.arena import Vote

_COLUMNS = ("battle_id", "time", "model_a", "model_b", "winner", "ranking_group", "voter")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")

CSV_HEADER = ",".join(_COLUMNS) + "\n"


def json_line(vote: Vote) -> str:
    return json.dumps(_fields(vote)) + "\n"


def csv_line(vote: Vote) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe in front."""
    cells = (cell or "" for cell in _fields(vote).values())
    line = io.StringIO()
    csv.writer(line).writerow(f"'{cell}" if _FORMULA.match(cell) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def _fields(vote: Vote) -> dict[str, str | None]:
    fields = vote.model_dump(mode="json")
    return {column: fields[column] for column in _COLUMNS}
