"""A row of held-out data, in the one shape that every format is read into."""

from typing import Any

from pydantic import BaseModel, Field

MOST_EXAMPLES = 2000


class Example(BaseModel, frozen=True, extra="forbid"):
    line: int = Field(ge=1, description="Where it starts in its file.")
    messages: list[dict[str, Any]] = Field(
        min_length=1,
        description="OpenAI's, with text as `content`, and an object as a call's `arguments`.",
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
