"""Turns `--with FILE`, `--set KEY=VALUE` and the named options into submission fields."""

import json
import re
from pathlib import Path
from typing import Any

import typer

from modelyard.cli.options import key_and_value
from modelyard.client.submissions import merged, read_submission_file
from modelyard.schemas.mistakes import did_you_mean
from modelyard.schemas.prompting import Formatter, GenerationParams
from modelyard.schemas.submission import Submission

_PARENTS = dict.fromkeys(GenerationParams.model_fields, "generation_params") | dict.fromkeys(
    Formatter.model_fields, "formatter"
)
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def overrides(file: Path | None, sets: list[str] | None, **named: str | None) -> dict[str, Any]:
    fields = read_submission_file(file) if file else {}
    for key, text in map(key_and_value, sets or []):
        parent, _, name = key.rpartition(".")
        parent = parent or _PARENTS.get(name, "")
        if not parent and name not in Submission.model_fields:
            hint = did_you_mean(name, [*Submission.model_fields, *_PARENTS])
            raise typer.BadParameter(f"{name} is not a known key.{hint}", param_hint="--set")
        value = _value(name, text)
        fields = merged(fields, {parent: {name: value}} if parent else {name: value})
    return merged(fields, {key: value for key, value in named.items() if value is not None})


def _value(name: str, text: str) -> Any:
    """Scalars stay text, for the schema to convert. `\\n` in a template is a new line."""
    if text == "null":
        return None
    unescaped = re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)
    if name.endswith("_template"):
        return unescaped
    if text.startswith(("[", "{")) and name in {
        "stopping_words",
        "reward_formatter",
        *_PARENTS.values(),
    }:
        try:
            return json.loads(text)
        except ValueError as error:
            raise typer.BadParameter(f"{name} is not JSON: {error}.", param_hint="--set") from error
    return [unescaped] if name == "stopping_words" else text
