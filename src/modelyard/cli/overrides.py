"""Turns `--with FILE`, `--set`, `--sweep` and the named options into submission fields."""

import json
import re
from pathlib import Path
from typing import Any

import typer

from modelyard.cli.options import key_and_value
from modelyard.client.submissions import merged, read_submission_file
from modelyard.errors import PermanentError
from modelyard.schemas.mistakes import did_you_mean
from modelyard.schemas.submission import Submission
from modelyard.schemas.sweep import PARENTS, swept

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_TAKE_JSON = {"stopping_words", "evaluations", "training", "reward_formatter", *PARENTS.values()}
_COMMA_OR_ESCAPE = re.compile(r"(\\.|,)", re.DOTALL)


def overrides(
    file: Path | None,
    sets: list[str] | None,
    sweeps: list[str] | None = None,
    **named: str | bool | None,
) -> dict[str, Any]:
    fields = read_submission_file(file) if file else {}
    for key, text in map(key_and_value, sets or []):
        parent, _, name = key.rpartition(".")
        parent = parent or PARENTS.get(name, "")
        if not parent and name not in Submission.model_fields:
            hint = did_you_mean(name, [*Submission.model_fields, *PARENTS])
            raise typer.BadParameter(f"{name} is not a known key.{hint}", param_hint="--set")
        value = _value(name, text)
        fields = merged(fields, {parent: {name: value}} if parent else {name: value})
    if sweeps:
        tables = [{key: _values(key, text)} for key, text in map(key_and_value, sweeps)]
        try:
            fields["sweep"] = swept(fields.get("sweep"), *tables)
        except ValueError as error:
            raise PermanentError("bad_submission", f"Bad sweep: {error}") from error
    return merged(fields, {key: value for key, value in named.items() if value is not None})


def _values(key: str, text: str) -> Any:
    """Commas part them, but for `\\,` and those within JSON."""
    name = key.rpartition(".")[2]
    if text.startswith(("[", "{")) and name in _TAKE_JSON:
        return _json(name, f"[{text}]", "--sweep")
    parts = [""]
    for piece in _COMMA_OR_ESCAPE.split(text):
        if piece == ",":
            parts.append("")
        else:
            parts[-1] += "," if piece == "\\," else piece
    spaces_count = name.endswith("_template") or name == "stopping_words"
    return [_value(name, part if spaces_count else part.strip()) for part in parts]


def _json(name: str, text: str, flag: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"{name} is not JSON: {error}.", param_hint=flag) from error


def _value(name: str, text: str) -> Any:
    """Scalars stay text, for the schema to convert. `\\n` in a template is a new line."""
    if text == "null":
        return None
    unescaped = re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)
    if name.endswith("_template"):
        return unescaped
    if text.startswith(("[", "{")) and name in _TAKE_JSON:
        return _json(name, text, "--set")
    return [unescaped] if name == "stopping_words" else text
