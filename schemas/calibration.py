"""The text that calibrated quantizing runs a model on, and what is recorded of it."""

import hashlib
import json
from operator import not_
from typing import Any, Literal

from pydantic import BaseModel, Field

CALIBRATED_SCHEMES = ("w4a16", "w8a8")


class Chat(BaseModel, frozen=True, extra="forbid"):
    messages: list[dict[str, Any]] = Field(min_length=1, description="As an example's.")
    tools: list[dict[str, Any]] | None = Field(default=None, exclude_if=not_)


class CalibrationData(BaseModel, frozen=True, extra="forbid"):
    """A user's own. Conversations go through the chat template, and texts do not."""

    format_version: Literal[1] = 1
    conversations: list[Chat] = []
    texts: list[str] = []

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump()).encode()).hexdigest()


class Calibrated(BaseModel, frozen=True):
    """How an artifact was calibrated. All of it is in the artifact's digest."""

    method: str
    seed: int
    data: str | None = None
    """The digest of the user's data. None if the model wrote its own text."""
