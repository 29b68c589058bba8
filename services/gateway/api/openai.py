"""OpenAI's API, where `model` is a submission id."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from aiohttp import web

from modelyard.errors import ModelyardError
from modelyard.inference.completions import Candidate, CompletionsClient, Delta, Usage
from modelyard.inference.request import CompletionRequest
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.record import Record
from modelyard.schemas.stages import now
from modelyard.services.gateway.api.openai_shapes import (
    ChatChoice,
    ChatCompletion,
    ChatCompletionBody,
    CompletionBody,
    Model,
    Models,
    Said,
    Sampling,
    TextChoice,
    TextCompletion,
    TokenCounts,
)
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.failures import failure_of
from modelyard.services.gateway.server_events import EventStream
from modelyard.system.tasks import together

_USUAL_MAX_TOKENS = 16  # OpenAI's default


async def models(call: Call) -> Models:
    """The models that can be chatted with."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up_live()
    return Models(data=[_model(catalog.serving[name]) for name in sorted(catalog.serving)])


async def model(call: Call) -> Model:
    """One model, and whether it is `ready`."""
    return _model(await call.gateway.catalog.current(call.submission_id))


async def chat_completion(
    call: Call, body: ChatCompletionBody
) -> ChatCompletion | web.StreamResponse:
    """The best of the submission's `best_of` replies; or with `stream`, one as it comes."""
    record = await call.gateway.catalog.for_chat(body.model)
    most = record.max_output_tokens  # the service's context has room for no more
    params = body.over(
        record.generation_params,
        max_output_tokens=min(most, body.max_completion_tokens or body.max_tokens or most),
        best_of=max(body.n, record.best_of),
    )
    chat_model = await call.gateway.models.acquire(with_fields(record, generation_params=params))
    head = _head("chatcmpl", body)
    if body.stream:
        roles = iter([{"role": "assistant"}])  # clients join what repeats, so it is said once
        return await _streamed(
            call,
            body,
            head | {"object": "chat.completion.chunk"},
            chat_model.stream(body.conversation(), seed=body.seed),
            lambda delta: {"delta": next(roles, {}) | {"content": delta.text}},
        )
    reply = await chat_model.reply(body.conversation(), seed=body.seed)
    choices = [
        ChatChoice(index=index, message=Said(content=each.text), finish_reason=each.finish_reason)
        for index, each in enumerate(_first(body.n, reply.candidates))
    ]
    return ChatCompletion(**head, choices=choices, usage=_counts([reply.usage]))


async def completion(call: Call, body: CompletionBody) -> TextCompletion | web.StreamResponse:
    """Continue a prompt as it is: no formatter, no stopping words and no best-of."""
    record = await call.gateway.catalog.for_chat(body.model)
    params = body.over(
        record.generation_params,
        max_output_tokens=body.max_tokens or _USUAL_MAX_TOKENS,
        best_of=body.n,
        stopping_words=[],
    )
    requests = [
        CompletionRequest(prompt, params, seed=body.seed, ignore_eos=body.ignore_eos)
        for prompt in body.prompt
    ]
    client = (await call.gateway.models.acquire(record, rewards=False)).client
    head = _head("cmpl", body)
    if body.stream:
        head["object"] = "text_completion"
        pieces = _in_turn(client, requests, body.n)
        return await _streamed(call, body, head, pieces, lambda delta: {"text": delta.text})
    completions = await together(client.complete(request) for request in requests)
    samples = (sample for each in completions for sample in _first(body.n, each.candidates))
    choices = [
        TextChoice(index=index, text=sample.text, finish_reason=sample.finish_reason)
        for index, sample in enumerate(samples)
    ]
    usage = _counts([each.usage for each in completions])
    return TextCompletion(**head, choices=choices, usage=usage)


async def _in_turn(
    client: CompletionsClient, requests: Sequence[CompletionRequest], n: int
) -> AsyncGenerator[Delta | Usage]:
    for number, request in enumerate(requests):
        async with contextlib.aclosing(client.stream(request)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Usage):
                    yield piece
                    continue
                for index in range(piece.index, n, request.samples):  # greedy: one stands for all
                    yield replace(piece, index=number * n + index)


async def _streamed(
    call: Call,
    body: Sampling,
    head: dict[str, Any],
    pieces: AsyncGenerator[Delta | Usage],
    shown: Callable[[Delta], dict[str, Any]],
) -> web.StreamResponse:
    usages: list[Usage | None] = []
    async with contextlib.aclosing(pieces):
        piece = await anext(pieces, None)  # so that a failure to start still gets its status
        stream = await EventStream.open(call.request)
        try:
            while piece is not None:
                if isinstance(piece, Usage):
                    usages.append(piece)
                elif piece.text or piece.finish_reason:
                    choice = {"index": piece.index, "finish_reason": piece.finish_reason}
                    await stream.send(head | {"choices": [choice | shown(piece)]})
                piece = await anext(pieces, None)
        except ModelyardError as error:
            await stream.send(failure_of(error))
            return stream.response
    if body.stream_options.include_usage:
        await stream.send(head | {"choices": [], "usage": _counts(usages)})
    await stream.write(data="[DONE]")
    return stream.response


def _first(n: int, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Greedy decoding gives one sample, which then stands for all."""
    return list(islice(cycle(candidates), n))


def _head(prefix: str, body: Sampling) -> dict[str, Any]:
    created = int(now().timestamp())
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "created": created, "model": body.model}


def _counts(usages: Sequence[Usage | None]) -> TokenCounts | None:
    known = [usage for usage in usages if usage is not None]
    if not known or len(known) < len(usages):
        return None
    read = sum(usage.prompt_tokens for usage in known)
    written = sum(usage.completion_tokens for usage in known)
    return TokenCounts(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)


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
    )
