"""OpenAI's API, where `model` is a submission id."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from aiohttp import web

from modelyard.errors import ModelyardError, PermanentError
from modelyard.inference.chat import Ask, ChatModel
from modelyard.inference.completions import CompletionsClient, Usage
from modelyard.inference.prompts import build_prompt, whole_prompt
from modelyard.inference.request import LONG_REPLY_TOKENS, CompletionRequest
from modelyard.inference.samples import Candidate, Delta
from modelyard.inference.tool_syntax import tool_syntax
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.prompting import Conversation
from modelyard.schemas.record import Record
from modelyard.schemas.stages import now
from modelyard.services.gateway.api.openai_answers import (
    ChatChoice,
    ChatCompletion,
    ChatLogprobs,
    Model,
    Models,
    Said,
    TextChoice,
    TextCompletion,
    TextLogprobs,
    TokenCounts,
)
from modelyard.services.gateway.api.openai_shapes import (
    ChatCompletionBody,
    CompletionBody,
    Sampling,
)
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.failures import failure_of
from modelyard.services.gateway.limits import Limits
from modelyard.services.gateway.server_events import EventStream
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

_USUAL_MAX_TOKENS = 16  # OpenAI's default
_MOST_ECHOED_SCORES = 600_000  # 32 prompts of 8,192 tokens, each with the likeliest beside it
_UNSTOPPED = "Stop words were not applied, since they would break the JSON of response_format."


async def models(call: Call) -> Models:
    """The models that can be chatted with."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up_live()
    seen = (_model(call.sees(record)) for record in catalog.serving.values())
    return Models(data=sorted(seen, key=lambda each: each.id))


async def model(call: Call) -> Model:
    """One model, and whether it is `ready`."""
    seen = call.sees(await call.named(call.submission_id))
    return _model(with_fields(seen, submission_id=call.submission_id))


async def chat_completion(
    call: Call, body: ChatCompletionBody
) -> ChatCompletion | web.StreamResponse:
    """The best of the submission's `best_of` replies; or with `stream`, one as it comes."""
    limits = Limits(await call.for_chat(body.model))
    record, asked = limits.record, body.max_completion_tokens or body.max_tokens
    params = body.over(record.generation_params, best_of=max(body.n, record.best_of))
    chat_model = await call.gateway.models.acquire(with_fields(record, generation_params=params))
    ask = await off_loop(lambda: _ask(chat_model, body, limits, asked))

    def notes(replies: Sequence[Candidate]) -> list[str]:
        used = params.model_copy(update={"max_output_tokens": ask.request.params.max_output_tokens})
        cuts = limits.notes(replies, used, asked, own_stop=body.stop is not None)
        unstopped = [_UNSTOPPED] * bool(body.response_format.wanted and params.stopping_words)
        return [*body.notes, *ask.prompt.notes, *unstopped, *cuts]

    def logprobs(said: Candidate | Delta) -> ChatLogprobs | None:
        return ChatLogprobs.of(said.scores, body.top_logprobs) if body.logprobs else None

    head = _head("chatcmpl", body)
    if body.stream:
        heard: list[Delta] = []

        def chunk(delta: Delta) -> dict[str, Any]:
            calls = [delta.call] if delta.call else []
            said = Said.of(delta, calls, sum(bool(each.call) for each in heard) if calls else 0)
            shown = said.model_dump(exclude={"role"} if heard else None)  # clients join repeats
            heard.append(delta)
            told = notes([Candidate.of(heard, ask.request)]) if delta.finish_reason else []
            return _chunk(delta, told, delta=shown, logprobs=logprobs(delta))

        head["object"] = "chat.completion.chunk"
        return await _streamed(call, body, head, chat_model.one(ask), chunk)

    reply = await chat_model.best(ask, body.conversation() if chat_model.ranker else Conversation())
    replies = _first(body.n, reply.candidates)
    choices = [
        ChatChoice(
            index=index,
            message=Said.of(each, each.calls),
            finish_reason=each.finish_reason,
            logprobs=logprobs(each),
        )
        for index, each in enumerate(replies)
    ]
    told = [*notes(replies), *filter(None, [call.hears(record, reply).ranking_note])]
    return ChatCompletion(**head, choices=choices, usage=TokenCounts.of([reply.usage]), notes=told)


def _ask(model: ChatModel, body: ChatCompletionBody, limits: Limits, asked: int | None) -> Ask:
    """Blocks."""
    chat, form = body.chat(model.tokenizer), body.form()
    body.check_schemas(form.tools if form else {})
    if limits.binds("max_input_tokens"):
        prompt = build_prompt(chat, model.formatter, model.params, model.tokenizer)
    else:
        prompt = whole_prompt(chat, model.formatter, model.tokenizer)
    most = limits.reply_tokens(len(prompt.token_ids), asked)
    syntax = tool_syntax(chat, model.formatter, model.tokenizer) if form and form.tools else None
    return model.ask(
        prompt,
        model.params.model_copy(update={"max_output_tokens": most}),
        Conversation(),
        form=form,
        syntax=syntax,
        continued=body.messages[-1].text if body.continue_final_message else None,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        seed=body.seed,
        top_logprobs=body.top_logprobs if body.logprobs else None,
        more=body.for_the_engine(),
    )


async def completion(call: Call, body: CompletionBody) -> TextCompletion | web.StreamResponse:
    """Continue a prompt as it is: no formatter, no stopping words and no best-of."""
    limits = Limits(await call.for_chat(body.model))
    asked = _USUAL_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    chat_model = await call.gateway.models.acquire(limits.record, rewards=False)
    requests = await off_loop(lambda: _requests(chat_model, body, limits, asked))

    def notes(index: int, said: Candidate | Delta) -> list[str]:
        most = requests[index // body.n].params.max_output_tokens
        return [limits.cut_by_context(most)] * (said.finish_reason == "length" and most < asked)

    def logprobs(said: Candidate | Delta, offset: int = 0) -> TextLogprobs | None:
        return None if body.logprobs is None else TextLogprobs.of(said.scores, offset)

    head = _head("cmpl", body)
    if body.stream:
        offsets: defaultdict[int, int] = defaultdict(int)

        def chunk(delta: Delta) -> dict[str, Any]:
            scores = logprobs(delta, offsets[delta.index])
            offsets[delta.index] += sum(len(score.token) for score in delta.scores)
            told = [*body.notes, *notes(delta.index, delta)] if delta.finish_reason else []
            return _chunk(delta, told, text=delta.text, logprobs=scores)

        head["object"] = "text_completion"
        return await _streamed(call, body, head, _in_turn(chat_model.client, requests, body), chunk)

    completions = await together(chat_model.client.complete(request) for request in requests)
    samples = list(enumerate(it for each in completions for it in _first(body.n, each.candidates)))
    choices = [
        TextChoice(index=index, text=it.text, finish_reason=it.finish_reason, logprobs=logprobs(it))
        for index, it in samples
    ]
    told = dict.fromkeys([*body.notes, *(note for each in samples for note in notes(*each))])
    usage = TokenCounts.of([each.usage for each in completions])
    return TextCompletion(**head, choices=choices, usage=usage, notes=list(told))


def _requests(
    model: ChatModel, body: CompletionBody, limits: Limits, asked: int
) -> list[CompletionRequest]:
    """Blocks."""
    if asked > (context := limits.record.context):
        raise PermanentError(
            "context_length_exceeded",
            f"max_tokens is {asked}, and the maximum context length of {body.model} is {context} "
            "tokens. Ask for fewer.",
        )
    params = body.over(model.params, best_of=body.n, stopping_words=[])
    body.check_schemas({})
    lengths = [
        len(model.tokenizer.encode_raw(it, body.add_special_tokens) if isinstance(it, str) else it)
        for it in body.prompt
    ]
    rooms = list(map(limits.room_after, lengths))
    scores = sum(lengths) * body.n * (1 + (body.logprobs or 0)) * body.echo
    if scores > _MOST_ECHOED_SCORES:
        raise PermanentError(
            "bad_request",
            f"With echo this asks for {scores:,} scores, and the limit is {_MOST_ECHOED_SCORES:,}. "
            "Send fewer prompts at once, or lower n or logprobs.",
        )

    def request(prompt: str | list[int], room: int) -> CompletionRequest:
        most = min(asked, room)
        return CompletionRequest(
            prompt,
            params.model_copy(update={"max_output_tokens": most}),
            body.stop_token_ids,
            body.seed,
            body.ignore_eos,
            top_logprobs=body.logprobs,
            echo=body.echo,
            open_ended=most > LONG_REPLY_TOKENS,
            schema=body.response_format.wanted,
            more=body.for_the_engine(),
        )

    return list(map(request, body.prompt, rooms))


async def _in_turn(
    client: CompletionsClient, requests: Sequence[CompletionRequest], body: CompletionBody
) -> AsyncGenerator[Delta | Usage]:
    for number, request in enumerate(requests):
        async with contextlib.aclosing(client.stream(request)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Usage):
                    yield piece
                    continue
                for index in range(piece.index, body.n, request.samples):  # greedy: one for all
                    yield replace(piece, index=number * body.n + index)


async def _streamed(
    call: Call,
    body: ChatCompletionBody | CompletionBody,
    head: dict[str, Any],
    pieces: AsyncGenerator[Delta | Usage],
    chunk: Callable[[Delta], dict[str, Any]],
) -> web.StreamResponse:
    usages: list[Usage | None] = []
    scored = body.logprobs is not None and body.logprobs is not False
    async with contextlib.aclosing(pieces):
        piece = await anext(pieces, None)  # so that a failure to start still gets its status
        stream = await EventStream.open(call.request)
        try:
            while piece is not None:
                if isinstance(piece, Usage):
                    usages.append(piece)
                elif piece.is_news or (scored and piece.scores):
                    await stream.send(head | chunk(piece))
                piece = await anext(pieces, None)
        except ModelyardError as error:
            await stream.send(failure_of(call.discreet(error)))
            return stream.response
    if body.stream_options.include_usage:
        await stream.send(head | {"choices": [], "usage": TokenCounts.of(usages)})
    await stream.write(data="[DONE]")
    return stream.response


def _chunk(piece: Delta, notes: list[str], **shown: Any) -> dict[str, Any]:
    choice = {"index": piece.index, "finish_reason": piece.finish_reason} | shown
    return {"choices": [choice]} | ({"notes": notes} if notes else {})


def _first(n: int, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Greedy decoding gives one sample, which then stands for all."""
    return list(islice(cycle(candidates), n))


def _head(prefix: str, body: Sampling) -> dict[str, Any]:
    created = int(now().timestamp())
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "created": created, "model": body.model}


def _model(record: Record) -> Model:
    return Model(
        id=record.submission_id,
        created=int(record.timestamp.timestamp()),
        owned_by=record.developer_uid or "operator",
        name=record.submission_id,
        ready=record.is_serving,
        model_name=record.model_name,
        ranking_group=record.ranking_group,
        asleep=record.is_asleep,
        max_model_len=record.context if record.is_serving else None,
    )
