"""Reads a file of battles in LMArena's columns, however it was saved."""

import io
import json
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from modelyard.arena.battle_rows import BadLineError, Cells, plain, rows
from modelyard.arena.tally import Battle
from modelyard.errors import PermanentError
from modelyard.schemas.arena import Winner

_AS_WRITTEN: dict[str, Winner] = {"model_a": "model_a", "model_b": "model_b", "tie": "tie"}
_VERDICTS: dict[str, Winner] = {
    "modela": "model_a",
    "a": "model_a",
    "modelb": "model_b",
    "b": "model_b",
    "tie": "tie",
    "tiebothbad": "tie",
    "bothbad": "tie",
    "draw": "tie",
}
_ONE_HOT: dict[tuple[bool | None, ...], Winner] = {
    (True, False, False): "model_a",
    (False, True, False): "model_b",
    (False, False, True): "tie",
}
_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "0,0", "false", "no", "", "none"), False
)
_NOT_TEXT = {
    b"PAR1": "a Parquet file. Save it as CSV or JSON Lines",
    b"PK\x03\x04": "a workbook or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
}


def read_battles(path: Path) -> Counter[Battle]:
    """How often each battle occurs in the file."""
    try:
        with path.open("rb") as file:
            start = file.peek(4)[:4]
            for mark, problem in _NOT_TEXT.items():
                if start.startswith(mark):
                    raise ValueError(f"it is {problem}")
            # A byte that is not UTF-8 matters only if it is in a model's name.
            with io.TextIOWrapper(file, json.detect_encoding(start), "surrogateescape") as text:
                return _counted(text)
    except OSError as error:
        raise PermanentError("bad_file", f"Cannot read {path}: {error.strerror}.") from error
    except RecursionError as error:
        raise PermanentError("bad_file", f"Cannot read {path}: it is nested too deeply.") from error
    except UnicodeError as error:
        message = f"Cannot read {path}: its text is damaged. Save it as UTF-8."
        raise PermanentError("bad_file", message) from error
    except ValueError as error:
        raise PermanentError("bad_file", f"Cannot read {path}: {error}.") from error


def respellings(battles: Counter[Battle]) -> dict[str, str]:
    """The commonest spelling, for each name that differs from it only in case or Unicode form.

    Spellings that have battled each other are different models, and are left alone.
    """
    uses: Counter[str] = Counter()
    for (a, b, _), count in battles.items():
        uses[a] += count
        uses[b] += count
    folded = {name: _folded(name) for name in uses}
    distinct = {folded[a] for a, b, _ in battles if a != b and folded[a] == folded[b]}
    usual = {folded[name]: name for name in sorted(uses, key=lambda name: (uses[name], name))}
    return {n: usual[key] for n, key in folded.items() if usual[key] != n and key not in distinct}


def respelled(battles: Counter[Battle], names: dict[str, str]) -> Counter[Battle]:
    merged: Counter[Battle] = Counter()
    for (a, b, winner), count in battles.items():
        merged[names.get(a, a), names.get(b, b), winner] += count
    return merged


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _counted(text: io.TextIOWrapper) -> Counter[Battle]:
    # Rows repeat, so each distinct one is understood only once.
    meanings: dict[Cells, Battle | None] = {}
    counts: dict[Cells, int] = {}
    for line, cells in rows(text):
        try:
            counts[cells] += 1
        except (KeyError, TypeError):
            meanings[cells] = _battle(cells, line)
            counts[cells] = 1
    battles: Counter[Battle] = Counter()
    for cells, battle in meanings.items():
        if battle is not None:
            battles[battle] += counts[cells]
    return battles


def _battle(cells: Cells, line: int) -> Battle | None:
    if any(isinstance(cell, list | dict) for cell in cells):
        raise BadLineError(line, "has a list or an object where a model or the winner should be")
    if all(isinstance(cell, str) and not cell.strip() for cell in cells):
        return None
    a, b = _name(cells[0], "model_a", line), _name(cells[1], "model_b", line)
    if len(cells) == 3:
        return a, b, _winner(cells[2], a, b, line)
    winner = _ONE_HOT.get(tuple(_FLAGS.get(str(cell).strip().lower()) for cell in cells[2:]))
    if winner is None:
        raise BadLineError(
            line, "should have one 1 and two 0s in winner_model_a, winner_model_b and winner_tie"
        )
    return a, b, winner


def _name(cell: Any, column: str, line: int) -> str:
    name = str(cell).strip() if type(cell) in (str, int) else ""
    if not name:
        raise BadLineError(line, f"has no name in {column}")
    try:
        name.encode()
    except UnicodeEncodeError as error:
        raise BadLineError(line, "is not UTF-8. Save the file as UTF-8") from error
    return name


def _winner(cell: Any, a: str, b: str, line: int) -> Winner:
    text = "" if cell is None else str(cell).strip()
    if text in _AS_WRITTEN:
        return _AS_WRITTEN[text]
    named: dict[str, Winner] = {a: "model_a", b: "model_b"}
    alike = {_folded(name): side for name, side in named.items()}
    winner = named.get(text) or alike.get(_folded(text)) or _VERDICTS.get(plain(text))
    if winner is None:
        has = f"the winner {text[:60]!r}" if text else "no winner"
        raise BadLineError(line, f"has {has}. It should be model_a, model_b or tie")
    return winner
