"""Reads a tool's argument that a model wrote as bare text between tags, by the tool's schema."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

_AS_PYTHON_PRINTS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_DEEPEST, _MOST_CHOICES = 4, 256


def argument(text: str, name: str, schema: Mapping[str, Any]) -> Any:
    """Raises ValueError if no reading of the text has a type and value that the schema allows."""
    choices = list(islice(_choices(schema["properties"][name], schema), _MOST_CHOICES))
    readings: list[Any] = [text]
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(_AS_PYTHON_PRINTS.get(text.strip(), text))
        json.dumps(parsed, allow_nan=False)
        is_untyped = not any(choice.keys() & {"type", "enum"} for choice in choices)
        readings.insert(0 if parsed is None or is_untyped else 1, parsed)
    for value in readings:
        if any(_fits(value, choice) for choice in choices):
            return value
    raise ValueError(name)


def _choices(part: Any, schema: Mapping[str, Any], depth: int = 0) -> Iterator[Mapping[str, Any]]:
    part = part if isinstance(part, Mapping) and depth < _DEEPEST else {}
    if reference := part.get("$ref"):
        target: Any = schema
        for key in str(reference).split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        yield from _choices(target, schema, depth + 1)
    elif branches := part.get("anyOf") or part.get("oneOf"):
        for branch in branches:
            yield from _choices(branch, schema, depth + 1)
    else:
        yield part


def _fits(value: Any, choice: Mapping[str, Any]) -> bool:
    types = choice.get("type") or list(_TYPES[type(value)])
    typed = _TYPES[type(value)].intersection([types] if isinstance(types, str) else types)
    return bool(typed) and value in choice.get("enum", [value])
