"""Reads messages, as OpenAI, ShareGPT and Chaiverse write them."""

import ast
import contextlib
import json
import warnings
from typing import Any

from modelyard.documents import snake_keys, unique_keys
from modelyard.schemas.examples import MOST_EXAMPLE_BYTES, Turn
from modelyard.schemas.prompting import MOST_MESSAGES

_SPEAKER = ("role", "from", "sender")
_TEXT = ("content", "value", "message", "text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    "function_call": "assistant",
}


def is_conversation(value: Any) -> bool:
    """Whether it is a list of messages. A row may have a `role` too, but has no text beside it."""
    keys = (
        {str(key).strip().lower() for key in each}
        for each in (value if isinstance(value, list) else ())
        if isinstance(each, dict)
    )
    return any(some.intersection(_SPEAKER) and some.intersection(_TEXT) for some in keys)


def unpacked(name: str, value: Any) -> Any:
    """What a text holds as JSON, or as pandas prints a list into a cell."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        if len(value) <= MOST_EXAMPLE_BYTES:  # a syntax tree takes hundreds of times its text
            failures = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            with contextlib.suppress(*failures), warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(value.strip())
        raise ValueError(f"{name} is a text that should hold JSON ({error})") from error


def listed(name: str, value: Any) -> list[Any]:
    if not isinstance(value := unpacked(name, value), list):
        raise ValueError(f"{name} should be a list")
    if len(value) > MOST_MESSAGES:
        raise ValueError(f"{name} has {len(value):,} items, and the limit is {MOST_MESSAGES:,}")
    return value


def read_turns(name: str, value: Any, unused: set[str]) -> list[dict[str, Any]]:
    """Plain texts alternate from the user's, and so do those of Alpaca's pairs."""
    given = [it for each in listed(name, value) for it in (each if _is_pair(each) else [each])]
    turns = []
    for at, each in enumerate(given):
        said = {"role": ("user", "assistant")[at % 2], "content": each}
        try:
            turns.append(_turn(snake_keys(each) if isinstance(each, dict) else said, unused))
        except ValueError as error:
            raise ValueError(f"in message {at + 1} of {name}, {error}") from error
    return turns


def read_text_value(name: str, value: Any) -> str:
    """A text, a number, or OpenAI's parts."""
    if isinstance(value, str | None):
        return value or ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError(f"{name} should be a text")
    for part in value:
        if not isinstance(part.get("text"), str):
            raise ValueError(f"{name} has a part of type {part.get('type')}, and only text is read")
    return "\n".join(part["text"] for part in value)


def read_tools(name: str, value: Any) -> list[Any] | None:
    """ShareGPT lists bare functions."""
    return [
        {"type": "function", "function": each} if _is_bare(each) else each
        for each in listed(name, value)
    ] or None


def chaiverse_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """With its messages as a `chat_history`, and the system's among them added to `memory`."""
    fields = dict(fields)
    if "messages" in fields and "chat_history" not in fields:
        fields["chat_history"] = fields.pop("messages")
    if isinstance(history := fields.get("chat_history"), list):
        said = [_chaiverse_message(each, len(history) - at) for at, each in enumerate(history)]
        system = [str(each.get("message")) for each in said if each.get("sender") == "system"]
        if system:
            fields["memory"] = "\n\n".join(filter(None, [fields.get("memory"), *system]))
        fields["chat_history"] = [each for each in said if each.get("sender") != "system"]
    return fields


def _chaiverse_message(value: Any, from_end: int) -> dict[str, Any]:
    """From Chaiverse's fields, OpenAI's, or plain texts that alternate and end with the user's."""
    if not isinstance(value, dict):
        return {"sender": "user" if from_end % 2 else "bot", "message": value}
    names = {"role": "sender", "content": "message"}
    fields = {names.get(key, key): each for key, each in snake_keys(value).items()}
    if (role := str(fields.get("sender")).strip().lower()) in ("user", "system"):
        fields["sender"] = role
    return fields


def _turn(given: dict[str, Any], unused: set[str]) -> dict[str, Any]:
    fields = {key: each for key, each in given.items() if each is not None}

    def take(names: tuple[str, ...]) -> Any:
        return next((fields.pop(name) for name in names if name in fields), None)

    speaker, content = take(_SPEAKER), take(_TEXT)
    if speaker is None:
        raise ValueError("`role` is missing, or ShareGPT's `from`")
    if (role := _ROLES.get(speaker := str(speaker).strip().lower())) is None:
        raise ValueError(f"the role {speaker[:40]!r} should be system, user, assistant or tool")
    calls = take(("tool_calls", "function_call"))
    if speaker == "function_call":
        calls, content = content, ""
    if content is None and not calls and not given.keys() & _TEXT:
        raise ValueError("`content` is missing, or ShareGPT's `value`")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    turn = {
        "role": role,
        "content": read_text_value("the content", content),
        "reasoning_content": take(_REASONING) or None,
        "tool_calls": _calls(calls) if calls else None,
    }
    unused.update(f"a message's `{key}`" for key in fields.keys() - Turn.model_fields.keys())
    return {key: each for key, each in fields.items() if key in Turn.model_fields} | turn


def _calls(value: Any) -> list[dict[str, Any]]:
    value, calls = unpacked("the tool call", value), []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError("a tool call should have a function's `name` and `arguments`")
        arguments = unpacked("`arguments`", function.get("arguments") or {})
        called = {"name": function["name"], "arguments": arguments}
        calls.append({"id": call.get("id"), "function": called})
    return calls


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _is_bare(tool: Any) -> bool:
    return isinstance(tool, dict) and "name" in tool and "function" not in tool
