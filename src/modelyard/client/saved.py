"""A model in a folder of this machine: whether it is all written, and whether it has changed."""

# os.path, because pathlib raises for a name that is too long.
# ruff: noqa: PTH112, PTH113

import contextlib
import filecmp
import hashlib
import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from modelyard.documents import MOST_SAVED_BYTES, MOST_SAVED_VALUES, read_saved_json
from modelyard.schemas import checkpoint_files as known
from modelyard.schemas.extent import check_extent
from modelyard.schemas.source import is_folder
from modelyard.schemas.submission import MODEL_FIELDS, Submission


def read_json(file: Path) -> dict[str, Any]:
    """Empty if it is missing, damaged or too large."""
    try:
        document = read_saved_json(file)
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def weight_files(folder: Path) -> list[Path]:
    """Those that would be loaded. A shard is listed even if it is not there."""
    files = []
    for kind in (known.WEIGHT_FILES, known.ADAPTER_WEIGHT_FILES):
        files += [folder / name for name in kind if os.path.isfile(folder / name)][:1]
    places = read_json(files[0]).get("weight_map") if files and files[0].suffix == ".json" else None
    shards = sorted({str(name) for name in places.values()}) if isinstance(places, dict) else []
    return [*files, *(folder / name for name in shards)]


def weight_bytes(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(file.stat().st_size for file in weight_files(folder))
    return 0


def model_files(folder: Path) -> list[Path]:
    """Those that decide what is served, unlike a log or the optimizer's state."""
    names = ["config.json", known.ADAPTER_CONFIG, known.GENERATION_CONFIG, "tokenizer.json"]
    names += [*known.VOCABULARIES, "merges.txt", *known.TOKENIZER_SETTINGS]
    small = [folder / name for name in names if os.path.isfile(folder / name)]
    return [*weight_files(folder), *small, *sorted(folder.glob(f"{known.TEMPLATE_FOLDER}*.jinja"))]


def unfinished(folder: Path) -> str | None:
    """What shows that the model is not all there."""
    if not (files := weight_files(folder)):
        return "it has no weights, or no index of them"
    if broken := next((file for file in files if not _is_whole(file)), None):
        return f"{broken.name} is missing or cut short"
    config = "config.json" if files[0].name in known.WEIGHT_FILES else known.ADAPTER_CONFIG
    return None if read_json(folder / config) else f"{config} is missing or cut short"


def base_named_by(folder: Path) -> str:
    """Empty unless it holds an adapter."""
    return str(read_json(folder / known.ADAPTER_CONFIG).get("base_model_name_or_path") or "")


def same_weights(one: Path, other: Path) -> bool:
    names = [file.name for file in weight_files(one)]
    return filecmp.cmpfiles(one, other, names, shallow=False)[0] == names


def stamp_of(submission: Submission) -> str | None:
    """It changes with any write to the submission's files on this machine. None if it has none."""
    named = [getattr(submission, field) or "" for field in MODEL_FIELDS]
    if is_folder(submission.model_repo) and not submission.base_model:
        named.append(base_named_by(Path(submission.model_repo)))
    folders = [Path(name).resolve() for name in named if is_folder(name) and os.path.isdir(name)]
    return stamp(file for folder in folders for file in model_files(folder)) if folders else None


def stamp(files: Iterable[Path]) -> str:
    return hashlib.sha256(ascii([_status(file) for file in files]).encode()).hexdigest()[:32]


def _status(file: Path) -> tuple[str | int, ...]:
    """Any write moves the last of these, the change time, which no program can set back."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return (str(file),)
    return str(file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_whole(file: Path) -> bool:
    if file.suffix == ".json":
        return bool(read_json(file))
    try:
        with file.open("rb") as opened:
            start = opened.read(8)
            if file.suffix != ".safetensors":
                # A zip's directory is written last. The pickles of old torch show no end.
                return zipfile.is_zipfile(opened) if start.startswith(b"PK") else len(start) == 8
            length = int.from_bytes(start, "little")
            text = opened.read(length if length <= MOST_SAVED_BYTES else 0).decode()
            check_extent(text, MOST_SAVED_VALUES)
            header = json.loads(text)
            ends = [each["data_offsets"][1] for k, each in header.items() if k != "__metadata__"]
            return bool(file.stat().st_size >= len(start) + length + max(ends))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False
