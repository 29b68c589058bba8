"""How a model writes a tool call, read from what its template makes of probe calls."""

import json
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from modelyard.inference.markup import ARGUMENTS, CALL_IDS, NAMES, Markup
from modelyard.inference.messages import Chat, bad_request
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Formatter


@dataclass(frozen=True)
class ToolSyntax:
    """A call is `before`, its name, `between`, its arguments and `after`, in a template's text.

    Where the model writes the id of a call, these hold one of `markup.CALL_IDS`.
    """

    before: str
    between: str
    after: str
    next_call: str | None
    """From the end of one call's arguments to the next one's name. None if a turn takes one."""
    parameter: tuple[str, str, str] | None = None
    """What comes before a key, between it and its value, and after the value. None if the
    arguments are one JSON object."""


AS_TEXT = ToolSyntax(
    before='<tool_call>\n{"name": "',
    between='", "arguments": ',
    after="}\n</tool_call>",
    next_call='}\n</tool_call>\n<tool_call>\n{"name": "',
)
"""What a model is taught in the system message, if its format has no place for tools."""

_known: WeakKeyDictionary[Markup, ToolSyntax | None] = WeakKeyDictionary()


def tool_syntax(chat: Chat, formatter: Formatter | None, tokenizer: ChatTokenizer) -> ToolSyntax:
    """Blocks at first use."""
    template = None if formatter else tokenizer.template_for(chat)
    if template is None or not (markup := tokenizer.markup(template)).takes_tools:
        return AS_TEXT
    if markup not in _known:
        # A template that writes no calls itself may still teach the usual form.
        taught = not markup.calls(1) and "<tool_call>" in template.source
        _known[markup] = AS_TEXT if taught else _find(markup)
    if (syntax := _known[markup]) is None:
        raise bad_request(
            "tools cannot be used with this model: its chat template shows a call's arguments "
            "neither as a JSON object nor as tagged parameters, so its calls could not be read. "
            "Leave tools out, or submit the model with a formatter."
        )
    return syntax


def _find(markup: Markup) -> ToolSyntax | None:
    # A template that prints its arguments as they come expects them as JSON text.
    arguments = json.dumps(ARGUMENTS) if repr(ARGUMENTS) in markup.calls(1) else ARGUMENTS
    # Kimi's templates write the id alone, and expect the name within it.
    for ids in (CALL_IDS, [f"functions.{name}:{at}" for at, name in enumerate(NAMES)]):
        before, name, rest = markup.calls(1, arguments, ids).partition(NAMES[0])
        if not name or name in rest:
            continue
        if found := _as_object(before, rest) or _as_parameters(before, rest, markup):
            syntax, written = found
            following = markup.calls(2, arguments, ids).partition(written)[2]
            next_call, name, _ = following.partition(NAMES[1])
            return replace(syntax, next_call=next_call if name else None)
    return None


def _as_object(before: str, rest: str) -> tuple[ToolSyntax, str] | None:
    """The syntax of one call, and the text of its arguments."""
    start = rest.partition(next(iter(ARGUMENTS)))[0].rfind("{")
    try:
        value, end = json.JSONDecoder().raw_decode(rest, max(0, start))
    except ValueError:
        return None
    if value != ARGUMENTS:
        return None
    return ToolSyntax(before, rest[:start], rest[end:], None), rest[start:end]


def _as_parameters(before: str, rest: str, markup: Markup) -> tuple[ToolSyntax, str] | None:
    gaps, tail = [], rest
    for word in (word for pair in ARGUMENTS.items() for word in pair):
        gap, _, tail = tail.partition(word)
        gaps.append(gap)
    head, middle, joint, middle_again = gaps
    # The joint of two parameters is the end of one, and then the start of the next.
    splits = [
        at for at in range(len(joint)) if tail.startswith(joint[:at]) and head.endswith(joint[at:])
    ]
    if middle != middle_again or not splits:
        return None
    at = max(splits, key=lambda at: (joint[at] == "<", at))
    opening, closing = joint[at:], joint[:at]
    if f"{opening}probe_b{middle}7{closing}" not in markup.calls(1, ARGUMENTS | {"probe_b": 7}):
        return None
    between, after = head.removesuffix(opening), tail.removeprefix(closing)
    syntax = ToolSyntax(before, between, after, None, (opening, middle, closing))
    return syntax, rest.removeprefix(between).removesuffix(after)
