"""The text that calibrated quantizing runs a model on, and what is recorded of it."""

import hashlib
import json
import re
from operator import not_
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from modelyard.schemas.examples import as_turns
from modelyard.schemas.prompting import MOST_MESSAGES

CALIBRATED_SCHEMES = ("w4a16", "w8a8")
MOST_DATA_BYTES = 512 * 1024
"""As JSON. That is more tokens than a calibration uses, and fits into one NATS message."""

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Chat(BaseModel, frozen=True, extra="forbid"):
    messages: list[dict[str, Any]] = Field(
        min_length=1,
        max_length=MOST_MESSAGES,
        description="OpenAI's, with text as `content`, and an object as a call's `arguments`.",
    )
    tools: list[dict[str, Any]] | None = Field(default=None, exclude_if=not_)

    _are_turns = field_validator("messages")(as_turns)


class CalibrationData(BaseModel, frozen=True, extra="forbid"):
    """A user's own. Conversations go through the chat template, and texts do not."""

    format_version: Literal[1] = 1
    conversations: list[Chat] = []
    texts: list[Annotated[str, Field(min_length=1)]] = []

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(json.dumps(self.model_dump()).encode()).hexdigest()}"

    @classmethod
    def of(cls, rows: list[Chat | str]) -> Self:
        chats = [row for row in rows if isinstance(row, Chat)]
        return cls(conversations=chats, texts=[row for row in rows if isinstance(row, str)])

    @property
    def rows(self) -> list[Chat | str]:
        return [*self.conversations, *self.texts]

    def describe(self) -> str:
        counts = {"conversation": len(self.conversations), "text": len(self.texts)}
        return " and ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)

    @model_validator(mode="after")
    def _holds_something(self) -> Self:
        if not self.rows:
            raise ValueError("It needs conversations or texts")
        return self


class Calibrated(BaseModel, frozen=True):
    """How an artifact was calibrated. All of it is in the artifact's digest."""

    method: str
    seed: int
    data: str | None = None
    """The digest of the user's data. None if the model wrote its own text."""

    def describe(self) -> str:
        text = f"the data {self.data[:19]}" if self.data else "text that the model wrote"
        return f"calibrated on {text} ({self.method}, seed {self.seed})"


def is_digest(named: str) -> bool:
    """Whatever else a submission names as its data is a file, which only a client reads."""
    return _DIGEST.fullmatch(named) is not None


def wants_calibration(calibrate: bool | None, data: object) -> bool | None:
    """Data asks for it too. None leaves it to the setting."""
    return True if calibrate is None and data else calibrate


def why_not_calibrated(scheme: str) -> str | None:
    if scheme in CALIBRATED_SCHEMES:
        return None
    return (
        f"The scheme {scheme} cannot be calibrated: only {' and '.join(CALIBRATED_SCHEMES)} can. "
        "Give one of those as the scheme, or turn calibrate off."
    )
