"""A chat with a unique word in place of each text, to see what a template does with its parts.

The texts themselves cannot show that: a template may trim or quote them, and they may repeat.
"""

import re
from dataclasses import replace
from typing import Any

from modelyard.inference.messages import Chat, Said

_WORD = re.compile(r"probe\d+x")

ESSENTIAL = frozenset({"a message", "tools", "a tool call"})
"""What is worth reshaping a chat for. A template is within its rights to leave out the rest."""


def probe_tool(name: str, *parameters: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": "A value."} for key in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": "A tool.", "parameters": schema}
    return {"type": "function", "function": function}


def probe_call(id_: str | None, name: str, arguments: object) -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


class Outline:
    def __init__(self, chat: Chat) -> None:
        self._parts: dict[str, str] = {}
        self._tool = self._word("tools") if chat.tools else "probe"
        self.chat = replace(
            chat,
            messages=[self._message(said) for said in _without_repeats(chat)],
            tools=chat.tools and [probe_tool(self._tool, "key")],
            documents=chat.documents
            and [dict.fromkeys(chat.documents[0], self._word("documents"))],
        )

    def missing(self, text: str) -> frozenset[str]:
        """The words that are not in the text."""
        return frozenset(self._parts.keys() - set(_WORD.findall(text)))

    def parts(self, words: frozenset[str]) -> list[str]:
        """What these words stand for."""
        return sorted({self._parts[word] for word in words})

    def essential(self, words: frozenset[str]) -> frozenset[str]:
        return frozenset(word for word in words if self._parts[word] in ESSENTIAL)

    def _word(self, part: str) -> str:
        word = f"probe{len(self._parts)}x"
        self._parts[word] = part
        return word

    def _message(self, said: Said) -> Said:
        calls = said.get("tool_calls")
        parts = {
            "content": "the text beside a tool call" if calls else "a message",
            "reasoning_content": "a message's reasoning_content",
        }
        # A result's name only repeats that of its call.
        if said["role"] != "tool":
            parts["name"] = "a message's name"
        outlined = {**said, **{key: self._word(parts[key]) for key in parts if said.get(key)}}
        if calls:
            outlined["tool_calls"] = [
                probe_call(call.get("id"), "probe", {"key": self._word("a tool call")})
                for call in calls
            ]
        return outlined


def _without_repeats(chat: Chat) -> list[Said]:
    """A third exchange like the two before it shows nothing new, so long chats share an outline."""
    kept: list[Said] = []
    shapes: list[object] = []
    for said in chat.messages:
        kept.append(said)
        plain = said["role"] != "tool" and not said.get("tool_calls")
        shapes.append((said["role"], *filter(said.get, said)) if plain else len(shapes))
        if len(shapes) > 5 and shapes[-2:] == shapes[-4:-2] == shapes[-6:-4]:
            del kept[-2:], shapes[-2:]
    return kept
