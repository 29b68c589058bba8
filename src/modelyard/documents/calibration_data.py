"""Reads a user's conversations or text, and draws as much of it as a calibration takes."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from modelyard.documents import snake_keys
from modelyard.documents.examples import (
    CONVERSING,
    TEMPLATED,
    file_rows,
    read_row,
    reading,
    summarised,
    where,
)
from modelyard.documents.turns import read_text_value
from modelyard.schemas.calibration import MOST_DATA_BYTES, CalibrationData, Chat
from modelyard.schemas.examples import Example

_LONGEST_TEXT = 4000
_LONGEST_CHAT = 16_000
_PASSAGE = re.compile(
    rf"\S.{{0,{_LONGEST_TEXT - 1}}}(?<=\S)(?!\S)|\S{{{_LONGEST_TEXT}}}", re.DOTALL
)
_FRAME_BYTES = 64

_CUT = f"Only the first {_LONGEST_CHAT:,} characters of a conversation are used"
_AS_TEXT = "`text` has been through a chat template, and is taken as plain text all the same"


def read_calibration_data(path: Path) -> tuple[CalibrationData, list[str]]:
    """The data, and sentences on what was taken and left out. Blocks."""
    reader = _Reader()
    with reading(path):
        rows = list(reader.rows(path))
        if not rows:
            raise ValueError("it holds no text")
        written = {to_json(row): row for row in rows}
        if not (drawn := [written[each] for each in _drawn(list(written))]):
            raise ValueError(f"none of its rows is under {MOST_DATA_BYTES >> 10} KiB")
    notes = [f"{remark} ({where(lines)})." for remark, lines in reader.remarks.items()]
    if repeats := len(rows) - len(written):
        notes.insert(0, f"Left out {repeats:,} of {len(rows):,} rows, as repeats.")
    if len(drawn) < len(written):
        most = f"as calibration data holds {MOST_DATA_BYTES >> 10} KiB at most"
        notes.insert(0, f"Drew {len(drawn):,} of {len(written):,} rows from all over it, {most}.")
    data = CalibrationData.of(drawn)
    taken = f"Took {data.describe()} from {path}, to calibrate on."
    return data, [taken, *summarised(notes + reader.notes, reader.unused, reader.count)]


def _drawn(rows: list[bytes]) -> Iterator[bytes]:
    """By their hashes, so that the order in the file does not matter."""
    room = MOST_DATA_BYTES - _FRAME_BYTES
    for row in sorted(rows, key=lambda row: hashlib.sha256(row).digest()):
        if len(row) < room:
            room -= len(row) + 1
            yield row


class _Reader:
    def __init__(self) -> None:
        self.count = 0
        self.notes: list[str] = []
        self.remarks: dict[str, list[int]] = defaultdict(list)
        self.unused: dict[str, list[int]] = defaultdict(list)

    def rows(self, path: Path) -> Iterator[Chat | str]:
        found = file_rows(path, self.notes, plain=(".txt", ".md", ""))
        for line, value in [(1, {"text": found})] if isinstance(found, str) else found:
            if (text := self._text(line, value)) is not None:
                self.count += 1
                yield from _PASSAGE.findall(text)
            elif row := read_row(line, value):
                self.count += 1
                for name in sorted(row[1]):
                    self.unused[name].append(line)
                yield self._chat(row[0])

    def _text(self, line: int, value: Any) -> str | None:
        """Of a row that has `text`, and no part of a conversation."""
        try:
            fields = snake_keys(value) if isinstance(value, dict) else {}
            given = {key for key, each in fields.items() if each not in (None, "", [])} - {"text"}
            if "text" not in fields or given & CONVERSING:
                return None
            text = read_text_value("`text`", fields["text"] or "")
            to_json(text)
        except PydanticSerializationError:
            raise ValueError(f"in line {line}, its text has half of a character") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"in line {line}, {error}") from error
        for name in sorted(given):
            self.unused[f"`{name}`"].append(line)
        if TEMPLATED.search(text):
            self.remarks[_AS_TEXT].append(line)
        return text

    def _chat(self, example: Example) -> Chat:
        messages = example.messages
        if example.speakers:  # many templates take one system message at most
            scene = "\n".join(filter(None, (said["content"] for said in messages[:2])))
            messages = [{"role": "system", "content": scene}] * bool(scene) + messages[2:]
        kept, room = [], _LONGEST_CHAT
        for said in messages:
            if room > 0:
                kept.append(said | {"content": said["content"][:room]})
            room -= len(said["content"])
        if kept != messages:
            self.remarks[_CUT].append(example.line)
        return Chat(messages=kept, tools=example.tools)
