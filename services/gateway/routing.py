"""A route, and all that happens to a request before and after its handler."""

import asyncio
import contextlib
import json
import typing
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from modelyard.bus.link import telling_when_full
from modelyard.errors import ModelyardError, PermanentError, TemporaryError
from modelyard.inference.control_tokens import clean
from modelyard.schemas.extent import check_extent
from modelyard.schemas.mistakes import explain
from modelyard.services.gateway.calls import Call, Gateway
from modelyard.services.gateway.cors import allow_origins
from modelyard.services.gateway.failures import failure_response

log = structlog.get_logger()

Access = Literal["anyone", "any key", "developer", "owner", "admin"]
"""An admin may do everything. `owner` is the developer of the submission in the path."""

_PATIENCE_SECONDS = 40
_TIMEOUTS_A_REPLY = 30  # a long reply goes on for as long as its tokens keep coming
_MOST_VALUES = 200_000
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Server": "modelyard",
}


@dataclass(frozen=True)
class Route:
    """The handler takes a Call, and may take a `body` and a `query`, each a pydantic model."""

    methods: str
    """With spaces between."""
    path: str
    access: Access
    handler: Callable[..., Awaitable[Any]]
    kind: Literal["plain", "inference", "endless"] = "plain"
    """`inference` goes on while the bus is away, and `endless` has no time limit."""
    reply: type[BaseModel] | None = None
    """What a handler that builds its own response puts in it."""
    streams: tuple[str, ...] = ("text/event-stream",)
    """The media types of a handler that may return a StreamResponse."""

    @cached_property
    def hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.handler)


def application(gateway: Gateway, routes: Sequence[Route]) -> web.Application:
    app = web.Application(middlewares=[failures], client_max_size=gateway.settings.max_body_bytes)
    endless: set[asyncio.Task[Any]] = set()

    async def end_streams(_: web.Application) -> None:
        for handler in endless:
            handler.cancel()

    for route in routes:
        resource = app.router.add_resource(route.path)
        for method in route.methods.split():
            resource.add_route(method, partial(_handle, gateway, route, endless))
    app.on_response_prepare.append(_add_headers)
    allow_origins(app, gateway.settings.cors_origins)
    app.on_shutdown.append(end_streams)
    return app


async def _handle(
    gateway: Gateway, route: Route, endless: set[asyncio.Task[Any]], request: web.Request
) -> web.StreamResponse:
    seconds = _PATIENCE_SECONDS
    if route.kind == "inference":
        settings = gateway.settings
        writing = _TIMEOUTS_A_REPLY * settings.request_timeout_seconds
        seconds += round(settings.wake_timeout_seconds + writing)
    try:
        async with asyncio.timeout(seconds) as deadline:
            call = await _identified(gateway, route, request)
            with gateway.callers.serving(call.key) if call.caller else contextlib.nullcontext():
                call = await _allowed(call, route.access)
                arguments = await _arguments(route, request)
                if route.kind == "endless" and (handler := asyncio.current_task()):
                    deadline.reschedule(None)
                    endless.add(handler)
                    handler.add_done_callback(endless.discard)
                try:
                    result = await route.handler(call, **arguments)
                except ModelyardError as error:
                    raise call.discreet(error) from error
    except TimeoutError as error:
        raise TemporaryError(
            "gateway_timeout", f"The request was not done within {seconds} s. Try again."
        ) from error
    if isinstance(result, web.StreamResponse):
        return result
    return web.Response(body=to_json(result), content_type="application/json")


async def _identified(gateway: Gateway, route: Route, request: web.Request) -> Call:
    if route.access == "anyone":
        return Call(gateway, request, None)
    key = await gateway.callers.identify(request.headers)
    if route.kind != "inference":
        if not gateway.state.link.is_connected:
            raise TemporaryError("bus_unreachable", "The gateway cannot reach NATS. Try again.")
        await gateway.callers.mirror.catch_up()  # so that not even a moment follows a revocation
        key = await gateway.callers.identify(request.headers)
    return Call(gateway, request, key)


async def _allowed(call: Call, access: Access) -> Call:
    if access in ("anyone", "any key"):
        return call
    role = call.key.role
    if role == "voter" or (access == "admin" and role != "admin"):
        needed = "an admin's" if access == "admin" else "a developer's or an admin's"
        raise PermanentError("forbidden", f"This needs {needed} key, not a {role}'s.")
    if access != "owner":
        return call
    record = await call.gateway.catalog.current(call.submission_id)
    if not call.owns(record):
        raise PermanentError("forbidden", f"{call.submission_id} is not your submission.")
    return replace(call, owned=record)


async def _arguments(route: Route, request: web.Request) -> dict[str, Any]:
    arguments = {}
    for name in route.hints.keys() & {"query", "body"}:
        model = route.hints[name]
        try:
            if name == "query":
                # aiohttp's pure-Python parser lets through bytes that are not UTF-8.
                given = {k: clean(v) for k, v in request.query.items() if v}
                arguments[name] = model.model_validate(given)
            else:
                arguments[name] = model.model_validate_json(await body_text(request))
        except ValidationError as error:
            lone = error.errors() if error.error_count() == 1 else []
            broken = lone and lone[0]["type"] == "json_invalid"  # explain() could quote a token
            mistakes = f"{lone[0]['msg']}." if broken else explain(error, model)
            raise PermanentError("bad_request", f"Bad {name}: {mistakes}") from error
    return arguments


async def body_text(request: web.Request) -> str:
    try:
        body = await request.read()
        text = body.decode(json.detect_encoding(body))  # which drops a byte order mark
        check_extent(text, _MOST_VALUES)
    except web.HTTPRequestEntityTooLarge as error:
        raise PermanentError(
            "too_large", f"The body is over the limit of {request.client_max_size:,} bytes."
        ) from error
    except (UnicodeDecodeError, web.RequestPayloadError) as error:
        raise PermanentError("bad_request", "Bad body: it is not UTF-8 text. Send JSON.") from error
    except ValueError as error:
        raise PermanentError("bad_request", f"Bad body: {error}.") from error
    return text


@web.middleware
async def failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        with telling_when_full():
            return await handler(request)
    except ModelyardError as error:
        if request.writer.output_size and request.transport is not None:
            request.transport.abort()  # the status has gone out, so only a cut can tell of it
        return failure_response(request, error)
    except web.HTTPMethodNotAllowed as refusal:
        allowed = ", ".join(sorted(refusal.allowed_methods))
        wrong = PermanentError("wrong_method", f"This route takes {allowed}, not {request.method}.")
        return failure_response(request, wrong, Allow=allowed)
    except web.HTTPNotFound:
        missing = PermanentError("not_found", "There is no such route. /openapi.json lists them.")
        return failure_response(request, missing)
    except ConnectionError:
        return web.Response(status=499)  # the caller has left, so nobody reads it
    except Exception:
        log.exception("A handler has a bug.", method=request.method, path=request.path)
        bug = ModelyardError("internal_error", "The gateway has a bug here. Its log says more.")
        return failure_response(request, bug)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
