"""The conversations that a score draws on: those that come with modelyard, or an operator's."""

import hashlib
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from modelyard.documents import read_text, snake_keys, unfenced
from modelyard.documents.json_rows import JsonCursor, is_header
from modelyard.documents.turns import chaiverse_fields
from modelyard.errors import PermanentError
from modelyard.schemas.mistakes import explain
from modelyard.schemas.prompting import Conversation, Message

SHIPPED = Path(__file__).with_name("conversations.jsonl")

_MAX_BYTES = 64 * 2**20
_MOST_KINDS = 100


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
        for place, fields in _objects(unfenced(read_text(path, _MAX_BYTES))):
            if is_header(fields):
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
    cursor = JsonCursor(text)
    while cursor.peek():
        line, value = cursor.line, cursor.value()
        if isinstance(value, dict) and "conversations" in (whole := snake_keys(value)):
            yield f"line {line}", {"version": whole.get("version", 1)}
            value = whole["conversations"]
        if isinstance(value, list):
            yield from ((f"conversation {n}", each) for n, each in enumerate(value, start=1))
        else:
            yield f"line {line}", value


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
        return _Entry.model_validate(chaiverse_fields(fields))
    except ValidationError as error:
        raise ValueError(f"in {place}, {explain(error, _Entry)}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"in {place}, {error}") from error
