"""The HTTP routes. Nothing here imports torch, so they answer while the model loads."""

import asyncio
import contextlib
import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.typedefs import Handler

from modelyard.services.predictor.protocol import (
    CompletionRequest,
    DetokenizeRequest,
    Request,
    RequestError,
    TokenChunk,
    TokenizeRequest,
    render_choice,
)

if TYPE_CHECKING:
    from modelyard.services.predictor.adapters import Adapter
    from modelyard.services.predictor.engine import Engine
    from modelyard.services.predictor.job import Job

MAX_BODY_BYTES = 8 * 2**20
_SWEEP_SECONDS = 2


class Server:
    def __init__(self, name: str, *, has_adapters: bool = False) -> None:
        self.name, self._has_adapters = name, has_adapters
        self.engine: Engine | None = None
        self._created = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
        application.router.add_get("/health", self._health)
        application.router.add_get("/v1/models", self._models)
        application.router.add_post("/v1/completions", self._completions)
        application.router.add_post("/tokenize", self._tokenize)
        application.router.add_post("/detokenize", self._detokenize)
        application.cleanup_ctx.append(self._sweeping)
        return application

    async def _sweeping(self, _: web.Application) -> AsyncIterator[None]:
        async def sweep() -> None:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                if self.engine:
                    await self.engine.adapters.sweep()

        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    def _loaded_engine(self) -> "Engine":
        if self.engine is None:
            raise RequestError(503, "The model is still loading. Wait until /health answers 200.")
        return self.engine

    async def _health(self, _: web.Request) -> web.Response:
        engine = self._loaded_engine()
        return web.json_response({"running": engine.running, "waiting": engine.waiting})

    async def _models(self, _: web.Request) -> web.Response:
        model = {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "modelyard",
            "max_model_len": self.engine.context if self.engine else None,
            "parent": None,
        }
        names = await self.engine.adapters.sweep() if self.engine else []
        adapters = [model | {"id": name, "parent": self.name} for name in names]
        return web.json_response({"object": "list", "data": [model, *adapters]})

    @contextlib.asynccontextmanager
    async def _adapter_for(self, request: Request) -> AsyncIterator["Adapter | None"]:
        if not request.model or request.model == self.name:
            yield None
            return
        message = f"The model `{request.model}` does not exist. This server has `{self.name}`"
        if not self._has_adapters:
            raise RequestError(404, f"{message}.", "model")
        async with self._loaded_engine().adapters.use(request.model) as adapter:
            if not adapter:
                raise RequestError(404, f"{message}, and no adapter of that name.", "model")
            yield adapter

    async def _tokenize(self, http: web.Request) -> web.Response:
        request, engine = TokenizeRequest.parse(await http.read()), self._loaded_engine()
        vocabulary, special = engine.vocabulary, request.add_special_tokens
        async with self._adapter_for(request):
            ids = await asyncio.to_thread(
                vocabulary.encode, request.prompt, add_special_tokens=special
            )
        pieces = list(map(vocabulary.piece, ids)) if request.return_token_strs else None
        counts = {"count": len(ids), "max_model_len": engine.context}
        return web.json_response(counts | {"tokens": ids, "token_strs": pieces})

    async def _detokenize(self, http: web.Request) -> web.Response:
        request, engine = DetokenizeRequest.parse(await http.read()), self._loaded_engine()
        engine.check_ids("tokens", request.tokens)
        async with self._adapter_for(request):
            text = await asyncio.to_thread(engine.vocabulary.decode, request.tokens)
        return web.json_response({"prompt": text})

    async def _completions(self, http: web.Request) -> web.StreamResponse:
        request = CompletionRequest.parse(await http.read())
        async with self._adapter_for(request) as adapter:
            return await self._complete(http, request, adapter)

    async def _complete(
        self, http: web.Request, request: CompletionRequest, adapter: "Adapter | None"
    ) -> web.StreamResponse:
        engine = self._loaded_engine()
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[list[TokenChunk]] = asyncio.Queue()

        def deliver(deltas: list[TokenChunk]) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, deltas)

        jobs = await asyncio.to_thread(engine.prepare, request, deliver, adapter)
        reply = _Reply(request.model or self.name, request, jobs, inbox)
        try:
            engine.submit(jobs)
            return await (reply.stream(http) if request.stream else reply.whole())
        finally:  # aiohttp cancels this handler when its caller leaves
            engine.cancel(jobs)


class _Reply:
    """Turns the engine's deltas into one JSON body, or into server-sent events."""

    def __init__(
        self,
        model: str,
        request: CompletionRequest,
        jobs: "list[Job]",
        inbox: asyncio.Queue[list[TokenChunk]],
    ) -> None:
        self._request, self._jobs, self._inbox = request, jobs, inbox
        self._tokens = 0
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> web.Response:
        by_choice = defaultdict(list)
        async for deltas in self._arrivals():
            for delta in deltas:
                by_choice[delta.index].append(delta)
        choices = [render_choice(by_choice[index], self._request) for index in sorted(by_choice)]
        return web.json_response(self._head | {"choices": choices, "usage": self._usage()})

    async def stream(self, http: web.Request) -> web.StreamResponse:
        headers = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)
        with contextlib.suppress(ConnectionError):
            await response.prepare(http)
            try:
                async for deltas in self._arrivals():
                    choices = (render_choice([delta], self._request) for delta in deltas)
                    await response.write(b"".join(self._event([choice]) for choice in choices))
                if self._request.stream_options.include_usage:
                    await response.write(self._event([], self._usage()))
            except RequestError as error:
                await response.write(f"data: {json.dumps(_error_body(error))}\n\n".encode())
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _arrivals(self) -> AsyncIterator[list[TokenChunk]]:
        unfinished = len(self._jobs) * self._request.n
        while unfinished:
            deltas = await self._inbox.get()
            if not deltas:
                raise next(job.failure for job in self._jobs if job.failure)
            self._tokens += sum(delta.token_id is not None for delta in deltas)
            unfinished -= sum(delta.finish_reason is not None for delta in deltas)
            yield deltas

    def _event(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> bytes:
        body = json.dumps(self._head | {"choices": choices, "usage": usage})
        return f"data: {body}\n\n".encode()

    def _usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(job.prompt) for job in self._jobs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(job.reused for job in self._jobs)},
        }


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        refusal = error
    except web.HTTPError as error:
        refusal = RequestError(error.status, f"{request.method} {request.path}: {error.text}")
    headers = {"Retry-After": "1"} if refusal.status in (429, 503) else None
    return web.json_response(_error_body(refusal), status=refusal.status, headers=headers)


def _error_body(error: RequestError) -> dict[str, Any]:
    kind = HTTPStatus(error.status).phrase.replace(" ", "") + "Error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.status}
    }
