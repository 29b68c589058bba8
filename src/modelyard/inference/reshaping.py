"""Ways to put a chat for a template or formatter that cannot take it as it is.

Each leaves a chat that it has no business with equal to what it was.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from modelyard.inference.messages import Chat, Said, opening, paragraphs

Reshape = Callable[[Chat], Chat]

_HOW_TO_CALL = (
    "You can call these tools:\n{tools}\n\nTo call one, answer in this form:\n{call}\n"
    "Its result comes back between <tool_response> and </tool_response>."
)


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    described = _HOW_TO_CALL.format(
        tools="\n".join(map(as_json, chat.tools)),
        call=_call_text({"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}),
    )
    first, *rest = chat.messages
    if not opening(chat.messages):
        first, rest = {"role": "system"}, [first, *rest]
    messages = [_with(first, paragraphs(first.get("content"), described)), *rest]
    return calls_as_text(replace(chat, messages=messages, tools=None))


def calls_as_text(chat: Chat) -> Chat:
    messages: list[Said] = []
    for at, said in enumerate(chat.messages):
        if said["role"] == "tool":
            result = f"<tool_response>\n{said.get('content', '')}\n</tool_response>"
            if at and chat.messages[at - 1]["role"] == "tool":
                result = f"{messages.pop()['content']}\n{result}"
            messages.append({"role": "user", "content": result})
        elif calls := said.get("tool_calls"):
            lines = [said.get("content"), *(_call_text(call["function"]) for call in calls)]
            rest = {key: value for key, value in said.items() if key != "tool_calls"}
            messages.append(_with(rest, "\n".join(filter(None, lines))))
        else:
            messages.append(said)
    return replace(chat, messages=messages)


def one_call_a_turn(chat: Chat) -> Chat:
    messages: list[Said] = []
    waiting: dict[str, Said] = {}
    for said in chat.messages:
        if said["role"] != "tool":
            messages += waiting.values()
            waiting = {}
        elif call := waiting.pop(said.get("tool_call_id", ""), None):
            messages.append(call)
        calls = said.get("tool_calls", [])
        if len({call.get("id") for call in calls}) == len(calls) > 1:
            first, *others = calls
            messages.append({**said, "tool_calls": [first]})
            waiting = {
                call.get("id"): {"role": "assistant", "tool_calls": [call]} for call in others
            }
        else:
            messages.append(said)
    return replace(chat, messages=[*messages, *waiting.values()])


def short_call_ids(chat: Chat) -> Chat:
    """Mistral's templates take nine letters and digits."""
    ids: dict[str, str] = {}

    def renamed(holder: Said, key: str) -> Said:
        if key not in holder:
            return holder
        return {**holder, key: ids.setdefault(holder[key], f"call{len(ids):05}")}

    messages = [
        {**said, "tool_calls": [renamed(call, "id") for call in said["tool_calls"]]}
        if "tool_calls" in said
        else renamed(said, "tool_call_id")
        for said in chat.messages
    ]
    return replace(chat, messages=messages)


def content_everywhere(chat: Chat) -> Chat:
    return replace(chat, messages=[_with(said, said.get("content", "")) for said in chat.messages])


def developer_as_system(chat: Chat) -> Chat:
    messages = [
        {**said, "role": "system"} if said["role"] == "developer" else said
        for said in chat.messages
    ]
    return replace(chat, messages=messages)


def one_opening_system(chat: Chat) -> Chat:
    count = opening(chat.messages)
    return replace(chat, messages=[*_merged(chat.messages[:count]), *chat.messages[count:]])


def no_late_system(chat: Chat) -> Chat:
    return _system_as_user(chat, opening(chat.messages))


def no_system(chat: Chat) -> Chat:
    return _system_as_user(chat, 0)


def alternating(chat: Chat) -> Chat:
    """The user first and last, and never the same side twice in a row."""
    count, nothing = opening(chat.messages), {"role": "user", "content": ""}
    turns = [nothing, *chat.messages[count:]]
    if chat.add_generation_prompt and turns[-1]["role"] == "assistant":
        turns.append(nothing)
    return replace(chat, messages=[*chat.messages[:count], *_merged(turns)])


# In the order in which they apply, each with what the format lacks and what was done about it.
RESHAPES: dict[Reshape, str] = {
    developer_as_system: "has no developer role, so those messages became system messages",
    one_opening_system: "takes one system message at the start, so those there were joined",
    tools_as_text: "does not take tools, so they are described in the system message, and calls "
    "and results are written as text",
    calls_as_text: "does not take tool calls or their results, so they are written as text",
    one_call_a_turn: "takes one tool call a turn, so each call was given its own",
    short_call_ids: "refuses the ids of the tool calls, so they were numbered afresh",
    content_everywhere: "needs content in every message, so a missing one was made empty",
    no_late_system: "refuses or drops a system message in mid-conversation, so it was folded "
    "into a user turn",
    no_system: "refuses or drops the system message, so it was folded into a user turn",
    alternating: "needs the user and the assistant to take turns, so messages in a row from one "
    "side were joined, and an empty user message was put where one was missing",
}

# The more that one changes, the sooner it is done without.
SPARED_FIRST = list(dict.fromkeys([tools_as_text, calls_as_text, no_system, *reversed(RESHAPES)]))


def reshape(chat: Chat, ways: Iterable[Reshape]) -> tuple[Chat, list[Reshape]]:
    """The chat after these, and those of them that changed it."""
    chat, used = replace(chat, messages=list(chat.messages)), []
    for way in ways:
        if (changed := way(chat)) != chat:
            chat = changed
            used.append(way)
    return chat, used


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call_text(function: Said) -> str:
    call = {"name": function["name"], "arguments": function.get("arguments", {})}
    return f"<tool_call>\n{as_json(call)}\n</tool_call>"


def _with(said: Said, content: str) -> Said:
    return {**said, "content": content}


def _system_as_user(chat: Chat, start: int) -> Chat:
    """Each from `start` on opens the user's next message, ends the last, or stands for one."""
    messages, run = list(chat.messages[:start]), list[Said]()
    for said in [*chat.messages[start:], {"role": None}]:
        if said["role"] in ("system", "user"):
            run.append(said)
            continue
        if any(each["role"] == "system" for each in run):
            run = _merged({**each, "role": "user"} for each in run)
        messages += [*run, said]
        run = []
    return replace(chat, messages=messages[:-1])


def _merged(messages: Iterable[Said]) -> list[Said]:
    runs: list[list[Said]] = []
    for said in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == said["role"] != "tool" and not last.get("tool_calls"):
            runs[-1].append(said)
        else:
            runs.append([said])
    return [_as_one(run) if len(run) > 1 else run[0] for run in runs]


def _as_one(run: list[Said]) -> Said:
    merged = {key: value for said in run for key, value in said.items()}
    for key in merged.keys() & {"content", "reasoning_content"}:
        merged[key] = paragraphs(*(said.get(key) for said in run))
    return merged
