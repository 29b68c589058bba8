"""A conversation in the shape that OpenAI's API and chat templates share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelyard.errors import PermanentError

Said = Mapping[str, Any]
"""One message."""

SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_FIELDS = ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Said]
    """Each has a `role`, and may have `content`, `name`, `reasoning_content`, `tool_call_id` and
    `tool_calls`, whose `arguments` are a dict."""
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The request's `chat_template_kwargs`."""
    template: str | None = None
    """The name of one of the model's templates."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def check(self) -> None:
        """Refuses what no template or formatter could make a prompt of."""
        if not self.messages:
            raise bad_request("messages is empty. Send at least one.")
        # A template may build a control token from a role.
        if any(said.get("role") not in _ROLES for said in self.messages):
            raise bad_request(f"A message has an unknown role. Use one of {', '.join(_ROLES)}.")
        if taken := [name for name in (*_FIELDS, "chat_template") if name in self.variables]:
            raise bad_request(
                f"chat_template_kwargs cannot set {taken[0]}. Give it as a field of the request."
            )
        if self.continue_final_message and self.add_generation_prompt:
            raise bad_request(
                "continue_final_message leaves the last message open, and add_generation_prompt "
                "opens another. Set one of them to false."
            )
        if self.continue_final_message and self.messages[-1].get("content") is None:
            raise bad_request("continue_final_message needs a last message that has content.")


def opening(messages: Sequence[Said]) -> int:
    """How many system messages come before any other."""
    others = (at for at, said in enumerate(messages) if said["role"] not in SYSTEM_ROLES)
    return next(others, len(messages))


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def bad_request(message: str) -> PermanentError:
    return PermanentError("bad_request", message)
