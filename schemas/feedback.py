"""A thumb up or down on a conversation with one model."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from modelyard.schemas.prompting import Message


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
