"""Writes a whole chat through a chat template or a formatter, with people's text kept as text."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from modelyard.inference import reshaping
from modelyard.inference.chat_template import ChatTemplate
from modelyard.inference.control_tokens import ControlTokens, clean
from modelyard.inference.messages import Chat, Said, bad_request, opening
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Formatter

NAME_CHARACTERS = 256
# Templates look these up, so they must stay as they are even if a control token has their name.
_SCHEMA_KEYS = {
    *("function", "name", "arguments", "id", "description", "parameters", "title", "text"),
    *("type", "properties", "required", "items", "enum", "default"),
}
_FOR_FORMATTERS = (
    reshaping.developer_as_system,
    reshaping.one_opening_system,
    reshaping.tools_as_text,
    reshaping.calls_as_text,
    reshaping.no_late_system,
)

Writer = Callable[[Chat], tuple[str, list[str]]]
"""From a chat to marked text, and notes on whatever was moved or left out."""


def template_writer(template: ChatTemplate, tokenizer: ChatTokenizer) -> Writer:
    def write(chat: Chat) -> tuple[str, list[str]]:
        guarded = _guarded(chat, tokenizer.control, lambda: tokenizer.markup(template).own)
        text, notes = template.write(guarded)
        return tokenizer.control.mark_written(text), notes

    return write


def formatter_writer(
    formatter: Formatter, source: Conversation | Chat, control: ControlTokens, characters: int
) -> Writer:
    """The writer stops, at the older end, once it is past `characters`: a long template over many
    short messages would otherwise give gigabytes."""
    speakers = source if isinstance(source, Conversation) else Conversation()
    names = {
        "bot_name": clean(speakers.bot_name[:NAME_CHARACTERS]),
        "user_name": clean(speakers.user_name[:NAME_CHARACTERS]),
    }
    marked = cache(control.mark)
    lines = {"user": formatter.user_template, "assistant": formatter.bot_template}

    def fill(template: str, **values: str) -> str:
        return marked(template).format_map(names | {k: control.mark(v) for k, v in values.items()})

    def write(chat: Chat) -> tuple[str, list[str]]:
        chat, notes = _guarded(chat, control, frozenset), list[str]()
        if isinstance(source, Chat):
            chat, notes = _for_formatter(chat, formatter)
        count = opening(chat.messages)
        memory, prompt, *_ = *(said.get("content", "") for said in chat.messages[:count]), "", ""
        parts, room = [fill(formatter.response_template) * chat.add_generation_prompt], characters
        for said in reversed(chat.messages[count:]):
            line = lines[said["role"]]
            if chat.continue_final_message and len(parts) == 1:
                line = "".join(line.rpartition("{message}")[:2])
            parts.append(fill(line, message=said.get("content", "")))
            if (room := room - len(parts[-1])) < 0:
                break
        parts.append(fill(formatter.prompt_template, prompt=prompt))
        parts.append(fill(formatter.memory_template, memory=memory))
        return "".join(reversed(parts)), notes

    return write


def _for_formatter(chat: Chat, formatter: Formatter) -> tuple[Chat, list[str]]:
    if chat.continue_final_message and opening(chat.messages) == len(chat.messages):
        raise bad_request("With a formatter, continue_final_message needs a turn to continue.")
    turns = [said for said in chat.messages if said["role"] != "tool"]
    given = {
        "a message's name": any(said.get("name") for said in turns),
        "a message's reasoning_content": any(said.get("reasoning_content") for said in turns),
        "documents": chat.documents,
        "chat_template_kwargs": chat.variables,
    }
    forgetful = "{memory}" not in formatter.memory_template
    chat, used = reshaping.reshape(chat, [*_FOR_FORMATTERS, *[reshaping.no_system] * forgetful])
    notes = [f"The formatter {reshaping.RESHAPES[way]}." for way in used]
    return chat, notes + [f"The formatter leaves out {part}." for part in given if given[part]]


def _guarded(chat: Chat, control: ControlTokens, own: Callable[[], frozenset[str]]) -> Chat:
    """`own` gives the control tokens that the assistant's text may keep."""

    def message(said: Said) -> Said:
        guarded = {key: _data(each, control, key) for key, each in said.items() if each is not None}
        if said["role"] == "assistant":
            for key in ("content", "reasoning_content"):
                if said.get(key) and guarded[key] != said[key] and control.found(said[key]):
                    guarded[key] = control.guard(said[key], own())
        return guarded

    try:
        return replace(
            chat,
            messages=list(map(message, chat.messages)),
            tools=_data(chat.tools, control),
            documents=_data(chat.documents, control),
            variables={key: _data(value, control) for key, value in chat.variables.items()},
        )
    except RecursionError as error:
        raise bad_request("The request's JSON is nested too deeply. Make it flatter.") from error


def _data(value: Any, control: ControlTokens, under: str = "") -> Any:
    """A JSON value with all of its text guarded. `under` is its key."""
    if isinstance(value, str):
        is_name = under in ("name", "required") and value not in _SCHEMA_KEYS
        return control.guard_name(value) if is_name else control.guard(value)
    if isinstance(value, Mapping):
        return {_data(k, control, "name"): _data(each, control, k) for k, each in value.items()}
    if isinstance(value, list | tuple):
        return [_data(each, control, under) for each in value]
    return value
