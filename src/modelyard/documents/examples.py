"""Reads held-out data, in the formats that fine-tuners keep it in."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelyard.documents import lines_of, read_text, snake_keys, unfenced
from modelyard.documents.json_rows import COMMENT, is_header, json_rows, within_limit
from modelyard.documents.table_rows import find_header, table_rows
from modelyard.documents.turns import (
    chaiverse_fields,
    is_conversation,
    listed,
    read_text_value,
    read_tools,
    read_turns,
)
from modelyard.errors import PermanentError
from modelyard.schemas.examples import Example
from modelyard.schemas.mistakes import did_you_mean, explain
from modelyard.schemas.prompting import Conversation

MOST_BYTES = 128 * 2**20
MOST_MARKS = 10_000_000
MOST_NOTES = 16

# Of each kind of field, the first that a row has is read.
_CHAT = ("messages", "conversations", "conversation", "chat_history")
_PROMPT = ("instruction", "prompt", "question", "query", "problem", "user", "input", "text")
_CONTEXT = ("input", "context")
_REPLY = (
    *("completion", "output", "response", "answer", "chosen"),
    *("reply", "reference", "target", "ideal", "assistant"),
)
_SYSTEM = ("system", "system_prompt")
_CHARACTER = ("memory", "bot_name", "user_name")
_ASKING = (*_CHAT, *_PROMPT, "prompts", "chosen")
CONVERSING = frozenset((*_ASKING, *_REPLY))

_EXPECTED = (
    "`messages`, `conversations`, `chat_history`, `instruction`, `prompt`, `question` or `text`"
)
_LOOKS_LIKE_JSON = re.compile(rf'(?:\s*+{COMMENT})*+(?:[\s\[]*+\{{|\s*+\[)\s*+"')
TEMPLATED = re.compile(r"<\|\w+\|>|\[INST\]|<start_of_turn>|### (?:Response|Assistant)")
_JSON, _TABLE, _TEXT = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt", "")
_NOT_READ = (".parquet", ".arrow", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".yaml", ".yml")
_OTHER_KIND = "only JSON Lines, JSON, CSV, TSV and .txt files are read. Save it as one of those"
_LONGEST_NOTE = 500


def read_examples(path: Path) -> tuple[list[Example], list[str]]:
    """Every row of the file, and notes on what was left out. Blocks."""
    examples: list[Example] = []
    notes: list[str] = []
    unused: dict[str, list[int]] = defaultdict(list)
    with reading(path):
        rows = file_rows(path, notes)
        for line, value in within_limit(_prompts(rows)) if isinstance(rows, str) else rows:
            if (row := read_row(line, value)) is not None:
                examples.append(row[0])
                for name in sorted(row[1]):
                    unused[name].append(line)
        if not examples:
            raise ValueError("it holds no rows")
    unanswered = [example.line for example in examples if not example.scored_turns]
    if 0 < len(unanswered) < len(examples):
        notes.insert(0, f"There is no reference reply, and so no loss, for {where(unanswered)}.")
    return examples, summarised(notes, unused, len(examples))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        stop = "" if str(cause).endswith("?") else "."
        raise PermanentError("bad_file", f"Cannot read {path}: {cause}{stop}") from error


def file_rows(
    path: Path, notes: list[str], plain: tuple[str, ...] = _TEXT
) -> Iterable[tuple[int, Any]] | str:
    """Each with its line. A file that has a `plain` ending and no structure is one text."""
    if (suffix := path.suffix.lower()) in _NOT_READ:
        raise ValueError(_OTHER_KIND)
    text = read_text(path, MOST_BYTES)
    _check_marks(text, ",\n[{")
    text = text if suffix in plain else unfenced(text)
    if suffix in _JSON or _LOOKS_LIKE_JSON.match(text) or not text.strip():
        return within_limit(json_rows(text, _ASKING, notes))
    header = find_header(text, _ASKING, within=20 if suffix in _TABLE else 1)
    if header and (suffix in _TABLE or header.separator == "\t"):  # as a spreadsheet saves .txt
        _check_marks(text, header.separator)
        return within_limit(table_rows(text, header, notes))
    if suffix in _TABLE:
        raise ValueError(f"line 1 should be a header that names a column {_EXPECTED}")
    if suffix not in plain:
        raise ValueError(_OTHER_KIND)
    return text


def _check_marks(text: str, marks: str) -> None:
    """Each may begin a value, which takes far more memory than its bytes."""
    if sum(map(text.count, marks)) > MOST_MARKS:
        raise ValueError(
            f"it has more than {MOST_MARKS:,} separators, brackets and line ends. Give a sample "
            "of its rows"
        )


def _prompts(text: str) -> Iterable[tuple[int, str]]:
    lines = enumerate(lines_of(text), start=1)
    return ((line, prompt) for line, written in lines if (prompt := written.strip(" \t\n\ufeff")))


def read_row(line: int, value: Any) -> tuple[Example, set[str]] | None:
    try:
        if is_header(value):
            return None
        row = _Row(value)
        return row.example(line), row.unused
    except ValidationError as error:
        raise ValueError(f"in line {line}, {explain(error, Example)}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"in line {line}, {error}") from error


class _Row:
    """Each field is taken out as it is read, so that what is left over was not used."""

    def __init__(self, value: Any) -> None:
        if isinstance(value, str | list):
            value = {"prompt" if isinstance(value, str) else "messages": value}
        if not isinstance(value, dict):
            raise ValueError(f"a row should be a text, or an object with {_EXPECTED}")
        given = snake_keys(value)
        self._names = list(given)
        self._fields = {key: each for key, each in given.items() if each not in (None, "", [])}
        self.unused: set[str] = set()

    def example(self, line: int) -> Example:
        messages, speakers = self._character() if self._is_chaiverse() else (self._chat(), None)
        if messages and messages[-1]["role"] == "assistant" and _is_blank(messages[-1]):
            messages.pop()
        if not messages or messages[-1]["role"] != "assistant":
            reply = self._said(_REPLY, "assistant")
            # In a preference set, `chosen` may repeat the prompt.
            repeats = len(reply) > 1 and reply[0]["role"] in ("system", "user")
            messages = reply if repeats else messages + reply
        if not any(said["role"] != "assistant" for said in messages):
            raise ValueError(self._lack())
        if not speakers and messages[0]["role"] != "system":
            messages = self._said(_SYSTEM, "system") + messages
        tools = read_tools(*found) if (found := self._take(("tools", "functions"))) else None
        self.unused.update(f"`{key}`" for key in self._fields)
        return Example(line=line, messages=messages, tools=tools, speakers=speakers)

    def _chat(self) -> list[dict[str, Any]]:
        is_history = "chat_history" in self._fields and self._fields.keys() & _PROMPT
        if not is_history and (found := self._take(_CHAT)):
            return read_turns(*found, self.unused)
        found = self._take(("history", "chat_history"))
        history = read_turns(*found, self.unused) if found else []
        is_text = self._fields.keys() & _PROMPT == {"text"}
        if is_text and TEMPLATED.search(str(self._fields["text"])):
            raise ValueError(
                "`text` has been through a chat template, which hides who says what. Give the "
                "data as it was before that, as `messages`"
            )
        asked = self._said((*_PROMPT, "prompts"), "user")
        if asked and (found := self._take(_CONTEXT)):
            asked[-1]["content"] += f"\n\n{read_text_value(*found)}"
        return history + asked

    def _is_chaiverse(self) -> bool:
        said = self._fields.get("chat_history") or self._fields.get("messages")
        if self._fields.keys() & _CHARACTER:
            return bool(said) or "chat_history" in self._names
        first = said[0] if isinstance(said, list) else None
        return isinstance(first, dict) and "sender" in snake_keys(first)

    def _character(self) -> tuple[list[dict[str, Any]], tuple[str, str]]:
        found = self._take(("chat_history", "messages"))
        fields = {
            key: self._fields.pop(key) for key in (*_CHARACTER, "prompt") & self._fields.keys()
        }
        fields = chaiverse_fields(fields | {"chat_history": listed(*found) if found else []})
        for said in fields["chat_history"]:
            self.unused.update(
                f"a message's `{key}`" for key in said.keys() - {"sender", "message"}
            )
        chat = Conversation.model_validate(fields)
        users, senders = ("user", chat.user_name), {said.sender for said in chat.chat_history}
        if len(senders) > 1 and senders.isdisjoint(users):
            raise ValueError("no sender is the user. Give the user's name as `user_name`")
        turns = [("system", chat.memory), ("system", chat.prompt)]
        turns += [
            ("user" if said.sender in users else "assistant", said.message)
            for said in chat.chat_history
        ]
        messages = [{"role": role, "content": content} for role, content in turns]
        return messages, (chat.bot_name, chat.user_name)

    def _said(self, names: tuple[str, ...], role: str) -> list[dict[str, Any]]:
        """A field that holds a text, a message or, as TRL allows, a list of messages."""
        if not (found := self._take(names)):
            return []
        name, value = found
        if is_conversation(messages := [value] if isinstance(value, dict) else value):
            return read_turns(name, messages, self.unused)
        text = read_text_value(name, value)
        return [{"role": role, "content": text}] if text.strip() else []

    def _take(self, names: tuple[str, ...]) -> tuple[str, Any] | None:
        return next(((f"`{it}`", self._fields.pop(it)) for it in names if it in self._fields), None)

    def _lack(self) -> str:
        if known := [name for name in _ASKING if name in self._names]:
            return f"`{known[0]}` has nothing to reply to. Fill it in, or remove the row"
        has = ", ".join(f"`{name[:40]}`" for name in self._names[:10]) or "no field"
        close = next(filter(None, (did_you_mean(name, _ASKING) for name in self._names[:10])), "")
        return f"a row needs {_EXPECTED}, and this one has {has}.{close}"


def _is_blank(said: dict[str, Any]) -> bool:
    return not (said["content"].strip() or said.get("tool_calls") or said.get("reasoning_content"))


def where(lines: list[int]) -> str:
    if len(lines) == 1:
        return f"line {lines[0]}"
    return f"{len(lines):,} rows, the first in line {lines[0]}"


def summarised(notes: list[str], unused: dict[str, list[int]], rows: int) -> list[str]:
    by_place = defaultdict(list)
    for name, lines in unused.items():
        by_place["" if len(lines) == rows else f" ({where(lines)})"].append(name)
    notes += [f"Not used{place}: {', '.join(names)}." for place, names in by_place.items()]
    notes = list(dict.fromkeys(notes))
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES - 1 :] = [f"There are {len(notes) - MOST_NOTES + 1:,} more such notes."]
    return [note if len(note) <= _LONGEST_NOTE else f"{note[:_LONGEST_NOTE]}…" for note in notes]
