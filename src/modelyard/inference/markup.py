"""What a template writes around the assistant's words, found by giving it probes."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from modelyard.errors import PermanentError
from modelyard.inference.chat_template import QUESTION, ChatTemplate
from modelyard.inference.control_tokens import ControlTokens
from modelyard.inference.messages import Chat, Said
from modelyard.inference.outline import probe_call, probe_tool

NAMES = ("probe_first", "probe_second")
ARGUMENTS = {"probe_a": "probe-one", "probe_b": "probe-two"}
CALL_IDS = ("call00000", "call00001")
TOOLS: list[Said] = [probe_tool(name, *ARGUMENTS) for name in NAMES]

_ANSWER = {"role": "assistant", "content": "probe-answer"}
_AGAIN = {"role": "user", "content": "probe-again"}
_THOUGHT, _RESULT = "probe-thought", "probe-result"
_WORD = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
# An opening text, and how its closing text is made from it.
_THINKING = [
    (re.compile(rf"([<\[◁]\|?)({_WORD}\|?[>\]▷])", re.IGNORECASE), r"\1/\2"),
    (re.compile(rf"<\|START_({_WORD})\|>", re.IGNORECASE), r"<|END_\1|>"),
    (re.compile(rf"<\|begin_of_({_WORD})\|>"), r"<|end_of_\1|>"),
]
_PAIRS = [
    ("<|channel>", "<|channel>thought", "<channel|>"),
    (
        "<|channel|>",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    ("<|inner_prefix|>", "<|inner_prefix|>", "<|inner_suffix|>"),
    ("[BEGIN FINAL RESPONSE]", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
]
"""Those whose names do not say so: a sign of the pair, its opening, and its closing."""


def thinking_among(text: str) -> tuple[str, str] | None:
    """The texts around reasoning, if the text names them."""
    for sign, opening, closing in _PAIRS:
        if sign in text:
            return opening, closing
    for pattern, closing in _THINKING:
        for found in pattern.finditer(text):
            if (close := found.expand(closing)) in text:
                return found[0], close
    return None


class Markup:
    """Everything here blocks at first use. A template that fails on a probe shows nothing."""

    def __init__(
        self,
        template: ChatTemplate,
        control: ControlTokens,
        added: Sequence[str],
        eos_ids: Sequence[int],
    ) -> None:
        self._template = template
        self._control = control
        self._added = added
        self._broken = False
        self._eos = {text for text, id_ in control.ids.items() if id_ in eos_ids}

    @cached_property
    def thinking(self) -> tuple[str, str] | None:
        source = self._template.source
        # A template may only strip old thoughts, or only open new ones, and so name one tag.
        halves = [tag.replace("/", "") for tag in re.findall(rf"</{_WORD}>", source)]
        halves += re.findall(rf"<{_WORD}>", source)
        return (
            self._shown_thinking()
            or thinking_among(source)
            or thinking_among(" ".join(f"{tag}</{tag[1:]}" for tag in halves))
            or thinking_among(" ".join(self._added))
        )

    @cached_property
    def turn_ends(self) -> list[str]:
        """The control tokens that follow an answer or a call, and never come within a turn."""
        found, answer = self._control.found, _ANSWER["content"]
        last_value = ARGUMENTS["probe_b"]
        called = self._calls_answered(2) or self._calls_answered(1)
        within = {
            *found("".join(self.thinking or ())),
            *found(self._turn(self._reasoned).rpartition(answer)[0]),
            *found(self._turn(called).rpartition(last_value)[0]),
        } - self._eos

        def after(word: str, text: str, until: str) -> list[str]:
            following = text.rpartition(word)[2].partition(until)[0] if word in text else ""
            return [token for token in found(following) if token not in within]

        ends = after(answer, self._after_question([_ANSWER]), _AGAIN["content"])
        # The answer may have a closing tag of its own, before the token that ends every turn.
        of_any_turn = next((t for t in found(self._asking)[:1] if t in ends), None)
        ends = ends[: ends.index(of_any_turn) + 1 if of_any_turn else 1]
        # Where nothing ends a turn, the model stops by opening the user's next.
        ends += after(answer, self._after_question([_ANSWER, _AGAIN]), _AGAIN["content"])[:1]
        closing = after(last_value, called, _RESULT)
        if not {*ends, *self._eos} & {*closing}:
            ends += closing[:1]
        return list(dict.fromkeys(ends))

    @cached_property
    def own(self) -> frozenset[str]:
        """The control tokens that the assistant writes within its turn, and that open no other."""
        found = self._control.found
        calls = f"{self.calls(2) or self.calls(1)}<tool_call></tool_call>"
        own = set(found(calls)) - set(found(self._after_question([_ANSWER, _AGAIN]) + self._asking))
        thinking = [found(text) for text in self.thinking or ()]
        # Where thought is a message of its own, its tokens are those of any turn.
        if all(len(tokens) < 2 for tokens in thinking):
            own.update(*thinking)
        return frozenset(own - self._eos - set(self.turn_ends))

    @cached_property
    def takes_tools(self) -> bool:
        return NAMES[0] in self._text(Chat([QUESTION], TOOLS))

    def calls(
        self, count: int, arguments: object = ARGUMENTS, ids: Sequence[str] = CALL_IDS
    ) -> str:
        """What the assistant writes to make this many probe calls. Empty if not all are shown."""
        turn = self._turn(self._after_question([_calling(count, arguments, ids)], TOOLS))
        if turn.count(ARGUMENTS["probe_a"]) != count:
            return ""
        head, value, tail = turn.rpartition(ARGUMENTS["probe_a"])
        for end in {*self.turn_ends, *self._eos}:
            tail = tail.partition(end)[0]
        if self.thinking:
            opening, closing = map(re.escape, self.thinking)
            head = re.sub(rf"\A\s*(?:{opening})?\s*{closing}\s*", "", head)
        return re.sub(r"\A\s*\n", "", head) + value + tail.rstrip()

    def _shown_thinking(self) -> tuple[str, str] | None:
        before, thought, after = self._reasoned.partition(_THOUGHT)
        between, answer, _ = after.partition(_ANSWER["content"])
        if not (thought and answer):
            return None
        if named := thinking_among(before + between):
            return named
        opening, closing = self._turn(before).strip(), between.strip()
        return (opening, closing) if opening and closing else None

    @cached_property
    def _reasoned(self) -> str:
        return self._after_question([{**_ANSWER, "reasoning_content": _THOUGHT}])

    @cached_property
    def _asking(self) -> str:
        """From the user's last word to where the model starts."""
        return self._text(Chat([QUESTION])).rpartition(QUESTION["content"])[2]

    def _turn(self, text: str) -> str:
        """Less the end of the user's turn and the header of the assistant's."""
        header = os.path.commonprefix([self._asking, text])  # noqa: RUF071 - these are no paths
        # The two may part within a tag, or after the tag that opens a thought.
        header = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", header) if header != self._asking else header
        if thinking := thinking_among(self._template.source):
            header = header.partition(thinking[0])[0]
        return text[len(header) :]

    def _calls_answered(self, count: int) -> str:
        results = [
            {"role": "tool", "name": name, "tool_call_id": id_, "content": _RESULT}
            for name, id_ in zip(NAMES[:count], CALL_IDS, strict=False)
        ]
        return self._after_question([_calling(count, ARGUMENTS, CALL_IDS), *results], TOOLS)

    def _after_question(self, messages: list[Said], tools: list[Said] | None = None) -> str:
        chat = Chat([QUESTION, *messages], tools, add_generation_prompt=False)
        return self._text(chat).rpartition(QUESTION["content"])[2]

    def _text(self, chat: Chat) -> str:
        if self._broken:
            return ""
        try:
            text = self._template.attempt(chat)
            # A template for tools may fail without any.
            if text is None and chat.tools is None:
                text = self._template.attempt(replace(chat, tools=TOOLS))
        except PermanentError:
            # Or each probe of an endless template would take its full time.
            self._broken = True
            return ""
        return text or ""


def _calling(count: int, arguments: object, ids: Sequence[str]) -> Said:
    calls = [probe_call(ids[at], NAMES[at], arguments) for at in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}
