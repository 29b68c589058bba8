"""Replies of a given form: JSON under a schema, and tool calls in the model's own syntax.

The model reasons and talks freely. Where the form starts, the reply goes on in a new request,
which the engine holds to a grammar. The engine has the prompt so far in its prefix cache.
"""

import contextlib
import json
import os
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from modelyard.errors import PermanentError
from modelyard.inference.arguments import argument
from modelyard.inference.completions import CompletionsClient, Usage
from modelyard.inference.request import CompletionRequest
from modelyard.inference.samples import Delta, ToolCall
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.inference.tool_syntax import ToolSyntax
from modelyard.system.threads import off_loop

Schema = Mapping[str, Any]

_MARKUP = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class Form:
    """What a reply may be."""

    schema: Schema | None = None
    """Of its text."""
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """Those that it may call, each with the schema of its arguments."""
    must_call: bool = False
    one_call: bool = False
    strict: frozenset[str] = frozenset()
    """The tools whose arguments must fit their schema in full, whatever the model's syntax."""


class _OutOfTokensError(Exception):
    pass


class SteeredSample:
    def __init__(
        self,
        client: CompletionsClient,
        tokenizer: ChatTokenizer,
        request: CompletionRequest,
        form: Form,
        syntax: ToolSyntax | None,
    ) -> None:
        self._client, self._tokenizer, self._request = client, tokenizer, request
        self._form, self._syntax = form, syntax
        self._written = ""
        self._tokens = 0
        self._last = Delta(0, "")
        self._is_calling = False

    async def events(self) -> AsyncGenerator[Delta | Usage]:
        try:
            async with contextlib.aclosing(self._deltas()) as deltas:
                async for delta in deltas:
                    yield replace(delta, finish_reason=None)
        except _OutOfTokensError:
            part = "call" if self._is_calling else self._last.ended_in
            self._last = Delta(0, "", "length", ended_in=part)
        last = self._last
        yield Delta(0, "", last.finish_reason, stop_word=last.stop_word, ended_in=last.ended_in)
        yield Usage(prompt_tokens=len(self._request.prompt), completion_tokens=self._tokens)

    async def _deltas(self) -> AsyncGenerator[Delta]:
        form, words = self._form, self._request.params.stopping_words
        opener = _opener(self._syntax.before) if self._syntax and not form.must_call else None
        talks = form.schema is None and not form.must_call
        said = False
        if opener or self._request.thinking:
            marks = [*filter(None, [opener]), *(words if talks else ())]
            async with contextlib.aclosing(self._ask(marks, thinks=True)) as deltas:
                async for delta in deltas:
                    if not talks and delta.text.strip():
                        self._written = self._written.removesuffix(delta.text)
                        yield Delta(0, "", reasoning=delta.reasoning)
                        break
                    said = said or bool(delta.text.strip())
                    yield delta

        calls = form.must_call or (opener is not None and self._last.stop_word == opener)
        if calls and opener and said and not _MARKUP.fullmatch(opener):
            calls = False  # plain text opens a call only at the start of a reply
            self._written += opener
            yield Delta(0, opener)
        elif talks and not calls:
            return
        rest = (
            self._calls() if calls else self._ask([] if form.schema else words, schema=form.schema)
        )
        async with contextlib.aclosing(rest):
            async for delta in rest:
                yield delta

    async def _calls(self) -> AsyncGenerator[Delta]:
        syntax = self._syntax
        assert syntax is not None
        lead = syntax.before.lstrip() if self._written else syntax.before
        while True:
            self._written, self._is_calling = self._written + lead, True
            name = await self._name(syntax.between)
            arguments = await self._arguments(name, syntax.parameter)
            self._is_calling = False
            yield Delta(0, "", call=ToolCall(name, arguments))
            if self._form.one_call or syntax.next_call is None:
                break
            ending = os.path.commonprefix([syntax.after, syntax.next_call])  # noqa: RUF071 - text
            self._written += ending
            if not await self._goes_on_with(_opener(lead := syntax.next_call[len(ending) :])):
                break
        self._last = Delta(0, "", "tool_calls")

    async def _name(self, between: str) -> str:
        # With its closing quote, or the model could not choose a name that begins another.
        quote = between[:1] if between[:1] in ('"', ">", "\n") else ""
        names, before = [name + quote for name in self._form.tools], self._written
        name = names[0] if len(names) == 1 else await self._text(choices=names)
        self._written = before + (name := name.removesuffix(quote)) + between
        return name

    async def _arguments(self, name: str, parameter: Sequence[str] | None) -> str:
        schema, before = self._form.tools[name], self._written
        if parameter and name not in self._form.strict:
            if (arguments := await self._parameters(schema, *parameter)) is not None:
                return json.dumps(arguments, ensure_ascii=False)
            self._written = before
        return await self._text(schema=schema)

    async def _parameters(
        self, schema: Schema, opening: str, between: str, closing: str
    ) -> dict[str, Any] | None:
        """The arguments in a syntax of tags. None if they are not those of the schema."""
        kinds, arguments = schema.get("properties") or {}, {}
        while await self._goes_on_with(opening.strip()):
            self._written += opening
            if (key := await self._text(until=between)) not in kinds or key in arguments:
                return None
            self._written += between
            text = await self._text(until=closing.rstrip())
            self._written += closing
            try:
                arguments[key] = argument(text, key, schema)
            except ValueError:
                return None
        return arguments if arguments.keys() >= set(schema.get("required") or ()) else None

    async def _goes_on_with(self, mark: str) -> bool:
        """Whether the model would write `mark` next. Nothing is written."""
        before = self._written
        async with contextlib.aclosing(self._ask([mark])) as deltas:
            async for delta in deltas:
                if delta.text.strip():
                    break
        wrote, self._written = self._written[len(before) :], before
        return self._last.stop_word == mark and not wrote.strip()

    async def _text(self, *, until: str = "", **held_to: Any) -> str:
        async with contextlib.aclosing(self._ask([until] if until else [], **held_to)) as deltas:
            return "".join([delta.text async for delta in deltas])

    async def _ask(
        self,
        stops: Sequence[str],
        *,
        schema: Schema | None = None,
        choices: Sequence[str] = (),
        thinks: bool = False,
    ) -> AsyncGenerator[Delta]:
        """Have the model go on from what is written."""
        first, guard = self._request, self._tokenizer.control.guard
        ids = await off_loop(lambda: self._tokenizer.encode_markup(self._written))
        self._tokens = min(len(ids), first.params.max_output_tokens)
        if not (left := first.params.max_output_tokens - self._tokens):
            raise _OutOfTokensError
        changes = {"max_output_tokens": left, "stopping_words": list(stops), "best_of": 1}
        choice = {"structured_outputs": {"choice": choices}} if choices else {}
        request = replace(
            first,
            prompt=[*map(int, first.prompt), *ids],
            params=first.params.model_copy(update=changes),
            thinking=first.thinking if thinks else None,
            schema=schema,
            special_tokens=None if schema or choices else first.special_tokens,
            more={**first.more, **choice},
        )
        text = ""
        async with contextlib.aclosing(self._client.stream(request, scored=True)) as events:
            async for event in events:
                if isinstance(event, Usage):
                    self._tokens += event.completion_tokens
                else:
                    self._written += event.lead + (guard(event.text) if schema else event.text)
                    self._last, text = event, text + event.text
                    yield event
        if self._last.finish_reason == "length":
            raise _OutOfTokensError
        if (choices and text not in choices) or (schema and not _is_json(text)):
            raise PermanentError(
                "request_refused",
                "A stop token ended the reply inside its JSON or its tool call. Leave the model's "
                "special tokens out of the schema.",
            )


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _opener(lead: str) -> str:
    """The part of a call's first text by which it is recognized."""
    markup = _MARKUP.match(lead.strip())
    return markup[0] if markup else lead.strip()
