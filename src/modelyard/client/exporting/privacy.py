"""Keeps paths, addresses and keys out of what is published."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from modelyard.schemas.source import is_folder
from modelyard.schemas.upload import UPLOAD_PREFIX
from modelyard.services.quantizer.sources import dump_json, parse_json

_SERVER = "a server"
_URL = re.compile(r"\w+://\S*[^\s.,;:)]")
_PATH = re.compile(r"(?<![\w/])(?:~|\.\.?)?(?:/[^\s/]+)+/(?=[^\s/])")
_WHOLE_PATH = re.compile(r"(/|~/|[A-Za-z]:\\)[\w.].*[/\\].+")
_PRIVATE_KEYS = re.compile(r"_?name_or_path|cache_dir|(use_auth_|hub_|hf_)?token|.*api_key")
_SECRET = re.compile(r"hf_[A-Za-z0-9]{30,}")


def public_name(name: str) -> str:
    """A model's, a file's or a judge's name, without where it is kept."""
    if "://" in name:
        return public_text(name)
    return PurePosixPath(name).name if is_folder(name) else name.removeprefix(UPLOAD_PREFIX)


def public_text(text: str, names: Iterable[str] = ()) -> str:
    """`names` are those that it may quote. Only by them is a bare host or a spaced path known."""
    text = _URL.sub(_SERVER, text)
    for name in sorted(names, key=len, reverse=True):
        if "://" not in name:
            text = text.replace(name, public_name(name))
        elif host := urlsplit(name).hostname:
            pattern = rf"(?<![\w.-])\[?{re.escape(host)}\]?(:\d+|(?![\w-]))"
            text = re.sub(pattern, _SERVER, text, flags=re.IGNORECASE)
    return _PATH.sub("", text)


def strip_private_settings(folder: Path) -> list[str]:
    """Takes out what a trainer has noted of its own machine, and returns a note for each file."""
    notes = []
    for file in (folder / "config.json", folder / "tokenizer_config.json"):
        settings = parse_json(file.name, file.read_bytes())
        if keys := _strip(settings):
            file.write_bytes(dump_json(settings))
            notes.append(f"Left out {', '.join(sorted(keys))} of {file.name}, as private.")
    return notes


def _strip(settings: dict[str, Any]) -> set[str]:
    stripped = set()
    for key, value in list(settings.items()):
        if isinstance(value, dict) and key != "added_tokens_decoder":
            stripped |= _strip(value)
        elif isinstance(value, str) and value and _is_private(key, value):
            del settings[key]
            stripped.add(key)
    return stripped


def _is_private(key: str, value: str) -> bool:
    return bool(
        _PRIVATE_KEYS.fullmatch(key) or _WHOLE_PATH.fullmatch(value) or _SECRET.match(value)
    )
