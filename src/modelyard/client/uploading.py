"""Sends a folder through the gateway: what the quantizer reads of it, and the gateway lacks."""

import contextlib
import logging
import os
import posixpath
import time
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelyard.client.connection import LONG_PATIENCE_SECONDS, Connection, path
from modelyard.documents import read_saved_json
from modelyard.errors import PermanentError
from modelyard.schemas import checkpoint_files as known
from modelyard.schemas.mistakes import explain
from modelyard.schemas.source import is_folder
from modelyard.schemas.upload import (
    PIECE_BYTES,
    Missing,
    Offer,
    hash_piece,
    piece_count,
    piece_size,
    upload_name,
)
from modelyard.system.folders import visible_paths
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

log = logging.getLogger(__name__)

_AT_ONCE = 4
_PIECE_SECONDS = 300
_SECONDS_BETWEEN_LINES = 5
_MOST_NAMED = 8


async def upload(gateway: Connection, folder: Path, *, has_base: bool = False) -> str:
    """Returns what `model_repo` is to say. `has_base` is whether `base_model` is given."""
    with _reading(folder):
        sizes = await off_loop(partial(_needed, folder, has_base))
        await gateway.call("GET", "/me")  # a wrong URL or key need not wait for the hashing
        offer = await _offer(folder, sizes)
        call = partial(gateway.call, seconds=_PIECE_SECONDS, patience=LONG_PATIENCE_SECONDS)
        begun = Missing.model_validate(await call("POST", "/uploads", json=offer.model_dump()))
        pieces = [(name, number) for name in sizes for number in begun.missing.get(name, ())]
        left = sum(piece_size(sizes[name], number) for name, number in pieces)
        if there := sum(sizes.values()) - left:
            log.info("upload: %s MB are there already", f"{there / 1e6:,.1f}")
        meter = Meter("upload", left)

        async def send(piece: tuple[str, int]) -> None:
            name, number = piece
            data = await off_loop(partial(_read, _path(folder, name), sizes[name], number))
            route = path("uploads", begun.upload_id, name, number)
            await call("PUT", route, data=memoryview(data))
            meter.advance(len(data))

        await for_each(pieces, send, _AT_ONCE)
    name = "".join(each if each.isprintable() else "-" for each in folder.name)
    return upload_name(name or "model", begun.upload_id)


def _needed(folder: Path, has_base: bool) -> dict[str, int]:
    """The size of each file that the quantizer would read, by its name in the upload."""
    paths = sorted([*folder.iterdir(), *folder.glob(f"{known.TEMPLATE_FOLDER}*.jinja")])
    entries = {entry.relative_to(folder).as_posix(): entry for entry in paths}
    entries.pop(known.TEMPLATE_FOLDER.rstrip("/"), None)
    present = {name for name, entry in entries.items() if entry.is_file()}
    if subfolders := known.model_subfolders(visible_paths(folder, known.NESTED_PATTERNS)):
        log.warning("upload: %s", known.subfolder_advice(subfolders))
    names = {*_model_files(folder, present, has_base), "config.json", known.GENERATION_CONFIG}
    names.update(known.tokenizer_names(present))
    if others := [name for name in entries if name not in names and not name.startswith(".")]:
        more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        log.info("upload: left out, as not needed: %s%s", ", ".join(others[:_MOST_NAMED]), more)
    return {
        name.replace(known.TEMPLATE_FOLDER, known.UPLOADED_TEMPLATES): entries[name].stat().st_size
        for name in sorted(names & present)
    }


def _path(folder: Path, name: str) -> Path:
    return folder / name.replace(known.UPLOADED_TEMPLATES, known.TEMPLATE_FOLDER, 1)


def _model_files(folder: Path, present: Collection[str], has_base: bool) -> list[str]:
    adapter = next((name for name in known.ADAPTER_WEIGHT_FILES if name in present), None)
    lora = [known.ADAPTER_CONFIG, adapter] if adapter and known.ADAPTER_CONFIG in present else []
    weights = next((name for name in known.WEIGHT_FILES if name in present), None)
    if weights and not has_base:
        shards = _shards(folder / weights, present) if weights.endswith(".json") else []
        return [weights, *shards, *lora]
    if weights and not lora:
        raise _bad(f"base_model is for a LoRA, and {folder} holds whole weights. Leave it out.")
    if not lora:
        raise _bad(
            f"{folder} has no model.safetensors, pytorch_model.bin, index of shards or LoRA "
            "adapter. Give the folder that save_pretrained wrote."
        )
    base = str(_json(folder / known.ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    # Path's is_dir raises on a long name.
    if not has_base and (is_folder(base) or os.path.isdir(base)):  # noqa: PTH112
        raise _bad(
            f"The adapter's base_model_name_or_path is the folder {base}, which is not uploaded. "
            "Set base_model (--base-model) to the base's id on the Hub, or merge the adapter "
            "with PEFT's merge_and_unload() and submit the result."
        )
    return lora


def _shards(index: Path, present: Collection[str]) -> set[str]:
    places = _json(index).get("weight_map")
    if not isinstance(places, dict):
        raise _bad(f"{index} has no weight_map. Save the model again.")
    shards = {posixpath.normpath(str(name).replace("\\", "/")) for name in places.values()}
    if lacking := sorted(shards.difference(present)):
        raise _bad(f"{lacking[0]} is in {index}, but is no file beside it. Put it there.")
    return shards


def _json(file: Path) -> dict[str, Any]:
    try:
        document = read_saved_json(file)
    except ValueError as error:
        raise _bad(f"{file} is not valid JSON ({error}). Correct it or save it again.") from error
    if not isinstance(document, dict):
        raise _bad(f"{file} should hold a JSON object. Save it again.")
    return document


async def _offer(folder: Path, sizes: dict[str, int]) -> Offer:
    hashes = {name: [""] * piece_count(size) for name, size in sizes.items()}
    meter = Meter("hash", sum(sizes.values()))

    async def fill(piece: tuple[str, int]) -> None:
        name, number = piece
        read = partial(_read, _path(folder, name), sizes[name], number)
        hashes[name][number] = await off_loop(lambda: hash_piece(read()))
        meter.advance(piece_size(sizes[name], number))

    await for_each(((name, n) for name in sizes for n in range(len(hashes[name]))), fill, _AT_ONCE)
    files = {name: {"size": size, "pieces": hashes[name]} for name, size in sizes.items()}
    try:
        return Offer.model_validate({"files": files})
    except ValidationError as error:
        raise _bad(f"{folder} cannot be uploaded: {explain(error, Offer)}") from error


def _read(file: Path, size: int, number: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(number * PIECE_BYTES)
        data = opened.read(PIECE_BYTES)
    if len(data) != piece_size(size, number):
        message = f"{file} changed while it was being read. Submit it again once it is saved."
        raise PermanentError("source_changed", message)
    return data


class Meter:
    def __init__(self, work: str, total: int) -> None:
        self._work, self._total, self._done = work, total, 0
        self._said = time.monotonic()

    def reach(self, done: int) -> None:
        if done > self._done:
            self.advance(done - self._done)

    def advance(self, count: int) -> None:
        self._done += count
        if self._done == self._total or time.monotonic() - self._said > _SECONDS_BETWEEN_LINES:
            self._said = time.monotonic()
            log.info(
                "%s: %s", self._work, f"{self._done / 1e6:,.1f} of {self._total / 1e6:,.1f} MB"
            )


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        if error.filename == str(folder):
            raise _bad(
                f"There is no folder {folder}. Give the folder that holds the model."
            ) from error
        raise _bad(f"{error.filename} was removed while it was being read.") from error
    except OSError as error:
        raise _bad(f"Cannot read {error.filename or folder}: {error.strerror}.") from error


def _bad(message: str) -> PermanentError:
    return PermanentError("bad_submission", message)
