"""The conversations that a score draws on: those that come with modelyard, or an operator's."""

import hashlib
import json
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from modelyard.documents import decode_text, snake_keys, unique_keys
from modelyard.errors import PermanentError
from modelyard.schemas.mistakes import explain
from modelyard.schemas.prompting import Conversation, Message

SHIPPED = Path(__file__).with_name("conversations.jsonl")

_MAX_BYTES = 64 * 2**20
_MOST_KINDS = 100
_HEADER = {"version", "about"}


class _Entry(Conversation, frozen=True, extra="forbid"):
    kind: str = Field(default="other", min_length=1, max_length=100)
    chat_history: list[Message] = Field(min_length=1)

    @field_validator("kind", mode="before")
    @classmethod
    def _one_spelling(cls, kind: Any) -> Any:
        if not isinstance(kind, str):
            return kind
        return unicodedata.normalize("NFKC", kind).strip().lower() or "other"


class Deck:
    """Deals from each kind in turn, in the same order for every model, and never runs out."""

    def __init__(self, by_kind: Mapping[str, Sequence[Conversation]]) -> None:
        self.by_kind = {
            kind: random.Random(kind).sample(some, len(some))
            for kind, some in sorted(by_kind.items())
        }
        self._kinds = list(self.by_kind)
        self.digest = hashlib.sha256(repr(self.by_kind).encode()).hexdigest()

    def draw(self, number: int) -> tuple[str, Conversation]:
        turn, seat = divmod(number, len(self._kinds))
        kind = self._kinds[seat]
        return kind, self.by_kind[kind][turn % len(self.by_kind[kind])]


def read_deck(path: Path) -> Deck:
    """From JSON or JSON Lines, whatever the file's name says. Blocks."""
    by_kind = defaultdict(list)
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        for place, fields in _objects(decode_text(data)):
            if _is_header(fields):
                continue
            entry = _entry(place, fields)
            by_kind[entry.kind].append(Conversation(**entry.model_dump(exclude={"kind"})))
        if not by_kind:
            raise ValueError("it holds no conversation")
        if len(by_kind) > _MOST_KINDS:
            raise ValueError(f"it has {len(by_kind)} kinds, and the limit is {_MOST_KINDS}")
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        raise PermanentError(
            "bad_conversations",
            f"Cannot read the conversations in {path}: {cause}. The operator must correct the "
            "file or score_conversations; then `modelyard retry` scores again.",
        ) from error
    return Deck(by_kind)


def _objects(text: str) -> Iterator[tuple[str, Any]]:
    """Each conversation, with its place in the file."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    at, line = 0, 1
    while at < len(text):
        if text[at] in " \t\n,\ufeff":  # files that were joined keep their byte order marks
            at, line = at + 1, line + (text[at] == "\n")
            continue
        value, end = decoder.raw_decode(text, at)
        if isinstance(value, dict) and "conversations" in (whole := snake_keys(value)):
            yield f"line {line}", {"version": whole.get("version", 1)}
            value = whole["conversations"]
        if isinstance(value, list):
            yield from ((f"conversation {n}", each) for n, each in enumerate(value, start=1))
        else:
            yield f"line {line}", value
        at, line = end, line + text.count("\n", at, end)


def _is_header(value: Any) -> bool:
    fields = snake_keys(value) if isinstance(value, dict) else {}
    if "version" not in fields or not fields.keys() <= _HEADER:
        return False
    if fields["version"] not in (1, "1"):
        raise ValueError(f"it has version {fields['version']!r}, and only 1 is known")
    return True


def _entry(place: str, value: Any) -> _Entry:
    try:
        if not isinstance(value, dict):
            raise ValueError("it should be an object with `messages` or `chat_history`")
        # An export may have keys of its own. One that is nearly ours is kept, to be refused.
        known = [*_Entry.model_fields, "messages"]
        given = snake_keys(value).items()
        fields = {
            key: each
            for key, each in given
            if each is not None and (key in known or get_close_matches(key, known, cutoff=0.8))
        }
        if "messages" in fields and "chat_history" not in fields:
            fields["chat_history"] = fields.pop("messages")
        if isinstance(history := fields.get("chat_history"), list):
            said = [_message(each, len(history) - at) for at, each in enumerate(history)]
            system = [str(each.get("message")) for each in said if each.get("sender") == "system"]
            if system:
                fields["memory"] = "\n\n".join(filter(None, [fields.get("memory"), *system]))
            fields["chat_history"] = [each for each in said if each.get("sender") != "system"]
        return _Entry.model_validate(fields)
    except ValidationError as error:
        raise ValueError(f"in {place}, {explain(error, _Entry)}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"in {place}, {error}") from error


def _message(value: Any, from_end: int) -> dict[str, Any]:
    """From Chaiverse's fields, OpenAI's, or plain texts that alternate and end with the user's."""
    if not isinstance(value, dict):
        return {"sender": "user" if from_end % 2 else "bot", "message": value}
    names = {"role": "sender", "content": "message"}
    fields = {names.get(key, key): each for key, each in snake_keys(value).items()}
    if (role := str(fields.get("sender")).strip().lower()) in ("user", "system"):
        fields["sender"] = role
    return fields
