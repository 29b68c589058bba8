"""A thumb up or down on a conversation with one model."""

from datetime import datetime
from operator import not_
from typing import Literal

from pydantic import BaseModel, Field

from modelyard.schemas.prompting import Message

KEPT_CHARACTERS = 16_384


class Feedback(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    submission_id: str
    sender: str
    """The name of the key that gave it."""
    conversation_id: str
    time: datetime
    thumbs_up: bool
    text: str
    chat_history: list[Message]
    bot_name: str
    user_name: str
    for_training: bool = Field(default=False, exclude_if=not_)
    """It was given under `keep_battle_text`. Only then are the memory and the prompt kept."""
    memory: str = Field(default="", exclude_if=not_)
    prompt: str = Field(default="", exclude_if=not_)
    edition: str | None = Field(default=None, exclude_if=not_)
    """The name of the edition that replied, unless that is the submission's first."""
