"""Reads the JSON, YAML and TOML files that people write, however their editor saved them."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.extent import check_extent

MAX_DOCUMENT_BYTES = 256 * 1024
MAX_DOCUMENT_VALUES = 10_000
MAX_DOCUMENT_DEPTH = 16
MOST_SAVED_BYTES = 128 << 20
MOST_SAVED_VALUES = 5_000_000  # the largest tokenizers have two million

SYNTAXES = {".json": "json", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}

# tomllib takes memory by the square of a dotted key's parts.
_ENDLESS_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*+){100}"""
)
_FENCED = re.compile(r"(\s*+)```\w*+ *+(\n.*\n)```\s*+", re.DOTALL)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_document(path: Path, *, syntax: str | None = None) -> dict[str, Any]:
    """The file's keys and values, with its top-level keys in `snake_case`."""
    syntax = syntax or SYNTAXES.get(path.suffix.lower())
    try:
        if syntax is None:
            raise ValueError("its name should end in .json, .yaml or .toml")
        document = _parse(unfenced(read_text(path, MAX_DOCUMENT_BYTES)), syntax)
        if not isinstance(document, dict):
            raise ValueError("it should hold keys and values")
        _check_extent(document)
        return snake_keys(document)
    except OSError as error:
        raise PermanentError("bad_file", f"Cannot read {path}: {error.strerror}.") from error
    except RecursionError as error:
        message = f"Cannot read {path}: it is nested too deeply. The limit is {MAX_DOCUMENT_DEPTH}."
        raise PermanentError("bad_file", message) from error
    except ValueError as error:
        raise PermanentError("bad_file", f"Cannot read {path}: {error}.") from error


def read_saved_json(path: Path) -> Any:
    """A config or a log that a program wrote. Raises OSError or ValueError."""
    text = read_text(path, MOST_SAVED_BYTES)
    check_extent(text, MOST_SAVED_VALUES)
    return json.loads(text)


def read_text(path: Path, most_bytes: int) -> str:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # which says nothing of a pipe
        data = b"" if size > most_bytes else file.read(most_bytes + 1)
    if max(size, len(data)) > most_bytes:
        limit = f"{most_bytes >> 20} MiB" if most_bytes >> 20 else f"{most_bytes >> 10} KiB"
        raise ValueError(f"it is larger than {limit}")
    return decode_text(data)


def decode_text(data: bytes) -> str:
    """Text with `\\n` line ends, from UTF-8 or from whatever its byte order mark says."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8") from error
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def unfenced(text: str) -> str:
    """Without the Markdown fence that was copied with it. Its lines keep their numbers."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def lines_of(text: str) -> Iterator[str]:
    """Each with its end. StringIO would copy the text, at four bytes a character."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


@lru_cache(maxsize=256)
def snake(key: str) -> str:
    """`Model Repo`, `model-repo` and `modelRepo` all become `model_repo`."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.strip())
    return re.sub(r"[-\s]+", "_", parted).lower()


def snake_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    return unique_keys((snake(str(key)), value) for key, value in mapping.items())


def unique_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key} is given twice")
        mapping[key] = value
    return mapping


def _parse(text: str, syntax: str) -> Any:
    if syntax == "json":
        try:
            return json.loads(text, object_pairs_hook=unique_keys)
        except json.JSONDecodeError as error:
            if not text.startswith(("#", "//", "/*"), error.pos):
                raise
            cure = "Remove it, or write the file as YAML"
            raise ValueError(f"JSON allows no comment, as in line {error.lineno}. {cure}") from None
    if syntax == "toml":
        if _ENDLESS_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    from modelyard.documents.plain_yaml import load_yaml  # PyYAML would slow every command's start

    return load_yaml(text, MAX_DOCUMENT_VALUES)


def _check_extent(document: Any) -> None:
    """Refuse what is small on disk and huge in memory, as YAML's aliases allow."""
    pending, values, characters = [(document, 1)], 1, 0
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DOCUMENT_DEPTH:
            raise RecursionError
        if isinstance(value, dict | list):
            values += len(value)
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            pending += [(each, depth + 1) for each in inner]
        characters += len(value) if isinstance(value, str) else 0
        if values > MAX_DOCUMENT_VALUES:
            raise ValueError(f"it holds more than {MAX_DOCUMENT_VALUES:,} values")
        if characters > MAX_DOCUMENT_BYTES:
            raise ValueError(f"its aliases make it larger than {MAX_DOCUMENT_BYTES // 1024} KiB")
