"""A model's own chat template, given a chat as it is, or in the nearest shape that it takes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from modelyard.inference import sandbox
from modelyard.inference.messages import Chat, Said, bad_request
from modelyard.inference.outline import Outline, probe_call, probe_tool
from modelyard.inference.reshaping import RESHAPES, SPARED_FIRST, Reshape, as_json, reshape

_PLANS_KEPT = 256
_HERE = "PROBE_CONTINUES_HERE"


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


QUESTION = Turn("user", "probe-question")._asdict()


class _Plan(NamedTuple):
    """What to do with the chats of one outline."""

    refused: bool
    reshapes: Sequence[Reshape]
    left_out: Sequence[str]


class ChatTemplate:
    """Nothing is run before it is asked for: a model with a formatter needs no sound template.

    Everything here blocks.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._plans: dict[bytes, _Plan] = {}

    def write(self, chat: Chat) -> tuple[str, list[str]]:
        """The prompt's text, and a note for whatever was moved or left out."""
        try:
            plan = self._plan(chat)
            # It may be the outline's words that the template refuses, and not their order.
            if plan.refused and (text := self.attempt(chat)) is not None:
                return text, self._unread(chat)
            reshaped, used = reshape(chat, plan.reshapes)
            text = self._render(reshaped)
        except sandbox.TemplateFailure as failure:
            self._check_sound(chat)
            raise bad_request(
                f"On this conversation, the model's chat template {failure.cause}. "
                "Change the conversation to suit it."
            ) from failure
        if "a message" in plan.left_out:
            self._check_sound(chat)
        notes = [f"The chat template {RESHAPES[way]}." for way in used]
        notes += [f"The chat template leaves out {part}." for part in plan.left_out]
        return text, notes + self._unread(chat)

    def attempt(self, chat: Chat) -> str | None:
        """The text for the chat as it is, or None if the template refuses it."""
        try:
            return self._render(chat)
        except sandbox.TemplateRefusal:
            return None

    def _plan(self, chat: Chat) -> _Plan:
        outline = Outline(replace(chat, continue_final_message=False))
        key = hashlib.sha256(ascii(outline.chat).encode()).digest()
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[key] = self._find_plan(outline)
        return plan

    def _find_plan(self, outline: Outline) -> _Plan:
        """Starts from the plainest shape, and takes back each change that is not needed."""
        tried: dict[tuple[Reshape, ...], frozenset[str] | None] = {}

        def missing(ways: Sequence[Reshape]) -> frozenset[str] | None:
            chat, used = reshape(outline.chat, ways)
            if (key := tuple(used)) not in tried:
                text = self.attempt(chat)
                tried[key] = None if text is None else outline.missing(text)
            return tried[key]

        def as_good(ways: Sequence[Reshape], best: frozenset[str]) -> bool:
            return (words := missing(ways)) is not None and outline.essential(words) <= best

        ways: list[Reshape] = []
        if not as_good([], frozenset()):
            best = missing(list(RESHAPES))
            if best is not None and not as_good([], best):
                ways = list(RESHAPES)
                for spared in SPARED_FIRST:
                    if as_good(fewer := [way for way in ways if way is not spared], best):
                        ways = fewer
        return _Plan(missing([]) is None, ways, outline.parts(missing(ways) or frozenset()))

    def _check_sound(self, chat: Chat) -> None:
        """Blames the template if it fails on the simplest of chats too."""
        tools = [probe_tool("probe", "key")] if chat.tools or chat.template else None
        if QUESTION["content"] not in self._render(Chat([QUESTION], tools)):
            raise sandbox.broken_template("leaves the user's message out of the prompt")

    def _unread(self, chat: Chat) -> list[str]:
        if unread := [name[:64] for name in chat.variables if name not in self._variables][:16]:
            return [f"The chat template never reads {', '.join(unread)} of chat_template_kwargs."]
        return []

    @cached_property
    def _variables(self) -> set[str]:
        return sandbox.variables(self.source)

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of models that see may take content only as a list of parts."""
        question = QUESTION["content"]
        return not self._shows([QUESTION], question) and self._shows(
            [_in_parts(QUESTION)], question
        )

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        call = probe_call("call00000", "probe", {"key": "probe-value"})
        said = {"role": "assistant", "content": "", "tool_calls": [call]}
        return not self._shows([QUESTION, said], "probe-value") and self._shows(
            [QUESTION, _arguments_as_text(said)], "probe-value"
        )

    def _shows(self, messages: list[Said], word: str) -> bool:
        try:
            return word in self._run(Chat(messages, [probe_tool("probe", "key")]), messages)
        except sandbox.TemplateRefusal:
            return False

    def _render(self, chat: Chat) -> str:
        messages = [
            {"thinking": said["reasoning_content"], **said} if "reasoning_content" in said else said
            for said in chat.messages
        ]
        if chat.continue_final_message:
            messages[-1] = {**messages[-1], "content": f"{messages[-1]['content']}{_HERE} "}
        if any("tool_calls" in said for said in messages) and self._needs_arguments_as_text:
            messages = list(map(_arguments_as_text, messages))
        if self._needs_parts:
            messages = list(map(_in_parts, messages))
        text = self._run(chat, messages)
        return _left_open(text, chat.messages[-1]) if chat.continue_final_message else text

    def _run(self, chat: Chat, messages: list[Said]) -> str:
        return sandbox.render(
            self.source,
            {
                **self._special_tokens,
                **chat.variables,
                "messages": messages,
                "tools": chat.tools,
                "documents": chat.documents,
                "add_generation_prompt": chat.add_generation_prompt,
            },
        )


def _left_open(text: str, last: Said) -> str:
    before, found, after = text.rpartition(_HERE)
    if not found or last["content"].strip() not in before:
        raise bad_request(
            "continue_final_message cannot be honoured: the model's chat template does not write "
            "the last message as it was given. Leave the field out, or change that message."
        )
    # A template that trims its messages would have trimmed this one.
    return before if after.startswith(" ") else before.rstrip()


def _in_parts(said: Said) -> Said:
    return {**said, "content": [{"type": "text", "text": said.get("content", "")}]}


def _arguments_as_text(said: Said) -> Said:
    def converted(call: Said) -> dict[str, Any]:
        function = call["function"]
        return {**call, "function": {**function, "arguments": as_json(function["arguments"])}}

    if "tool_calls" not in said:
        return said
    return {**said, "tool_calls": list(map(converted, said["tool_calls"]))}
