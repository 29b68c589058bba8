"""A row of held-out data, in the one shape that every format is read into."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, field_validator, model_validator
from pydantic_core import from_json

from modelyard.schemas.prompting import MOST_MESSAGES

MOST_EXAMPLES = 2000
MOST_EXAMPLE_BYTES = 256 * 1024


class _Function(BaseModel, extra="forbid"):
    name: str = Field(min_length=1)
    arguments: dict[str, Any]


class _Call(BaseModel, extra="forbid"):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class Turn(BaseModel, extra="forbid"):
    """What one of an example's messages may hold."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    weight: Literal[0, 1] | None = None
    """An assistant's turn of weight 0 is context, and does not count for the loss."""


_TURNS = TypeAdapter(list[Turn])


def as_turns(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    given = [{key: it for key, it in said.items() if it is not None} for said in messages]
    return [turn.model_dump(exclude_none=True) for turn in _TURNS.validate_python(given)]


class Example(BaseModel, frozen=True, extra="forbid"):
    line: int = Field(ge=1, description="Where it starts in its file.")
    messages: list[dict[str, Any]] = Field(
        min_length=1,
        max_length=MOST_MESSAGES,
        description="OpenAI's, with text as `content`, and an object as a call's `arguments`. "
        "An assistant's turn with `weight` 0 does not count for the loss.",
    )
    tools: list[dict[str, Any]] | None = None
    speakers: tuple[str, str] | None = Field(
        None,
        description="The bot's and the user's names in a Chaiverse conversation. Its first two "
        "messages are then system messages, which may be empty: the memory and the prompt.",
    )

    @property
    def asked(self) -> list[dict[str, Any]]:
        """What a candidate replies to: all but the reference."""
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    @property
    def reference(self) -> str | None:
        last = self.messages[-1]
        return last.get("content") if last["role"] == "assistant" else None

    @property
    def scored_turns(self) -> list[int]:
        """The places of the messages that count for the loss. A first message has no prompt."""
        asks = (at for at, said in enumerate(self.messages) if said["role"] != "assistant")
        start = next(asks, 0)
        return [
            at
            for at, said in enumerate(self.messages)
            if at > start and said["role"] == "assistant" and said.get("weight", 1)
        ]

    _are_turns = field_validator("messages")(as_turns)

    @model_validator(mode="after")
    def _can_be_asked(self) -> Self:
        if self.speakers and [said["role"] for said in self.messages[:2]] != ["system"] * 2:
            raise ValueError("with speakers, the first two messages should be system messages")
        # A character may speak first, from its memory alone.
        cues = (it for it in self.asked if self.speakers or it["role"] in ("user", "tool"))
        if not any(said["content"].strip() for said in cues):
            raise ValueError("there is nothing to reply to: it needs a message from the user")
        return self

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        try:
            stored = json.dumps(vars(self), ensure_ascii=False, allow_nan=False).encode()
            from_json(stored)  # which allows less nesting than json does
        except UnicodeEncodeError:
            raise ValueError("its text has half of a character, such as \\ud83d") from None
        except (ValueError, TypeError, RecursionError):
            raise ValueError("a tool or a call holds NaN, or is nested too deeply") from None
        if len(stored) > MOST_EXAMPLE_BYTES:
            raise ValueError(
                f"it takes {len(stored):,} bytes as JSON, and the limit is "
                f"{MOST_EXAMPLE_BYTES >> 10} KiB. Shorten it, or leave it out"
            )
        return self
