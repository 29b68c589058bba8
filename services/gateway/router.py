"""Answers at records' endpoints, with no key, as each submission's own server would."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web

from modelyard.errors import PermanentError, TemporaryError
from modelyard.inference.completions import UNREACHABLE, Target
from modelyard.inference.meter import unmetered
from modelyard.inference.models import ChatModels
from modelyard.schemas.record import Record
from modelyard.services.gateway.catalog import Catalog
from modelyard.services.gateway.routing import body_text, failures
from modelyard.system.connections import Tries

_CHAT = "v1/chat/completions"
# No other route of a server is passed on: with those, one user could unload another's adapter.
_PASSED_ON = "{path:v1/completions|v1/chat/completions|tokenize|detokenize}"


def router_application(router: "Router", max_body_bytes: int) -> web.Application:
    app = web.Application(middlewares=[failures], client_max_size=max_body_bytes)
    app.router.add_post(f"/{_PASSED_ON}", router.pass_on)  # for a client that drops the path
    app.router.add_post(f"/{{id}}/{_PASSED_ON}", router.pass_on)
    app.router.add_get("/{id}/v1/models", router.models)
    app.router.add_get("/{id}/health", router.health)
    return app


@dataclass(frozen=True)
class Router:
    catalog: Catalog
    chat_models: ChatModels
    session: aiohttp.ClientSession

    async def health(self, request: web.Request) -> web.Response:
        """A probe is no use, and wakes nothing."""
        await self._record(request.match_info["id"])
        return web.Response()

    async def models(self, request: web.Request) -> web.Response:
        record = await self._record(request.match_info["id"])
        model = {
            "id": record.submission_id,
            "object": "model",
            "created": int(record.timestamp.timestamp()),
            "owned_by": "modelyard",
            "max_model_len": record.context,
        }
        return web.json_response({"object": "list", "data": [model]})

    async def pass_on(self, request: web.Request) -> web.StreamResponse:
        body, path = await _json_object(request), request.match_info["path"]
        record = await self._record(request.match_info.get("id") or str(body.get("model")))
        name = record.submission_id
        if body.get("model") not in (None, "", name):
            raise PermanentError("not_found", f"This endpoint serves only the model {name}.")
        if path == _CHAT and record.attached:
            raise PermanentError(
                "bad_request",
                f"{name} is an adapter, and its server knows only the base's chat template. "
                "Use /v1/completions here, or the gateway's /v1/chat/completions.",
            )
        meter = self.chat_models.meters(name) if path.endswith("completions") else unmetered
        with meter() as reading:
            try:
                async with (
                    self.chat_models.hold(record) as target,
                    self._asked(target, path, body) as (answer, chunks),
                ):
                    kind = {"Content-Type": answer.headers.get("Content-Type", "application/json")}
                    response = web.StreamResponse(status=answer.status, headers=kind)
                    reading.answered(answer.status)
                    await response.prepare(request)
                    async for lines in _renamed(chunks, target.model, name):
                        reading.passed(lines)
                        await response.write(lines)
                    return response
            except aiohttp.ClientError as error:
                raise TemporaryError(UNREACHABLE, str(error)) from error

    @asynccontextmanager
    async def _asked(
        self, target: Target, path: str, body: dict[str, Any]
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, AsyncIterator[bytes]]]:
        """The answer of the first replica that gets as far as the start of its body."""
        tries = Tries()
        timeout = aiohttp.ClientTimeout(
            sock_connect=tries.connect_seconds
        )  # the rest is the caller's
        url, body = f"{target.address}/{path}", body | {"model": target.model}
        while True:
            async with AsyncExitStack() as held:
                try:
                    post = self.session.post(url, json=body, timeout=timeout, allow_redirects=False)
                    answer = await held.enter_async_context(post)
                    first = await answer.content.readany()
                except aiohttp.ClientError as error:
                    if await tries.again(error):
                        continue
                    raise
                if not await tries.again(answer.status):
                    yield answer, _chunks(first, answer.content)
                    return

    async def _record(self, submission_id: str) -> Record:
        record = await self.catalog.find(submission_id) or await self.catalog.current(submission_id)
        if not record.wants_service:
            raise PermanentError("not_found", record.why_not_serving)
        if record.endpoint is None:
            raise TemporaryError("no_service", record.why_not_serving)
        return record


async def _json_object(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await body_text(request))
    except ValueError as error:
        raise PermanentError("bad_request", f"Bad body: {error}.") from error
    if not isinstance(body, dict):
        raise PermanentError("bad_request", "Bad body: it must be a JSON object.")
    return body


async def _chunks(first: bytes, rest: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    yield first
    async for chunk in rest.iter_any():
        yield chunk


async def _renamed(chunks: AsyncIterator[bytes], served: str, name: str) -> AsyncIterator[bytes]:
    """Whole lines as they come. Within a JSON string quotes are escaped, so no text can match."""
    field = re.compile(rb'("model": ?")%s"' % re.escape(served.encode()))
    renamed, rest = rb'\g<1>%s"' % name.encode(), b""
    async for chunk in chunks:
        lines, end, rest = (rest + chunk).rpartition(b"\n")
        if end:
            yield field.sub(renamed, lines + end)
    if rest:
        yield field.sub(renamed, rest)
