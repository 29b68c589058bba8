"""Turns a failed validation into sentences that name every mistake."""

import difflib
import typing
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

_MOST_MISTAKES = 20
_TOO_MANY_TO_READ = 10_000  # each takes a kilobyte once it is read
_LONGEST_VALUE = 60


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """All the mistakes in one message, with a suggestion for each misspelt key."""
    if error.error_count() > _TOO_MANY_TO_READ:
        return f"There are {error.error_count():,} mistakes, too many to list."
    details = error.errors()
    sentences = [_sentence(detail, model) for detail in details[:_MOST_MISTAKES]]
    if len(details) > _MOST_MISTAKES:
        sentences.append(f"There are {len(details) - _MOST_MISTAKES} more mistakes.")
    return " ".join(sentences)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest choice; or nothing."""
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _sentence(detail: ErrorDetails, model: type[BaseModel]) -> str:
    path = ".".join(str(part)[:_LONGEST_VALUE] for part in detail["loc"])
    match detail["type"]:
        case "missing":
            return f"{path} is missing."
        case "extra_forbidden":  # its value is never repeated: it may be a secret
            return f"{path} is not a known key.{_suggestion(path, model)}"
        case "model_type" | "dict_type":
            return f"{path or 'It'} should be an object of keys and values."
        case "value_error":
            return f"{path} {str(detail['ctx']['error']).rstrip('.')}.".lstrip()
    complaint = detail["msg"].partition(" ")[2] if " should " in detail["msg"] else detail["msg"]
    value = repr(detail["input"])
    return f"{path} {complaint}{f', not {value}' if len(value) <= _LONGEST_VALUE else ''}."


def _suggestion(path: str, model: type[BaseModel]) -> str:
    known = list(_paths(model))
    parent, _, key = path.rpartition(".")
    misplaced = [other for other in known if other.rpartition(".")[2] == key]
    if misplaced:
        return f" Did you mean {misplaced[0]}?"
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == parent]
    return did_you_mean(key, siblings)


def _paths(model: type[BaseModel]) -> Iterable[str]:
    for name, field in model.model_fields.items():
        yield name
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from (f"{name}.{inner}" for inner in kind.model_fields)
