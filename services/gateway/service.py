"""Puts the gateway's parts together, and has them listen."""

import errno
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from urllib.parse import urlsplit

import structlog
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from modelyard.errors import BlockedError
from modelyard.inference.completions import open_session
from modelyard.inference.models import open_chat_models
from modelyard.services.gateway.callers import Callers
from modelyard.services.gateway.calls import Gateway
from modelyard.services.gateway.catalog import Catalog
from modelyard.services.gateway.drain import Drain
from modelyard.services.gateway.index import Index
from modelyard.services.gateway.matchmaker import Matchmaker
from modelyard.services.gateway.quota import Quota
from modelyard.services.gateway.router import Router, router_application
from modelyard.services.gateway.routes import ROUTES
from modelyard.services.gateway.routing import application
from modelyard.services.gateway.thumb_counts import ThumbCounts
from modelyard.services.gateway.traffic import Traffic
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.battles import Battles
from modelyard.state.comparisons import Comparisons
from modelyard.state.feedback import Thumbs
from modelyard.state.keys import Keys
from modelyard.stores.opening import open_store
from modelyard.worker import Chore, Service

log = structlog.get_logger()

_USUAL_PORT, _USUAL_ENDPOINT_PORT = 8080, 8081
_REPAIRS_A_TURN = 15  # so that a model is awake for much longer than it takes to start
_LOOPBACK = "127.0.0.1"


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with open_gateway(settings, state) as gateway:
        await gateway.callers.mirror.catch_up()
        await gateway.catalog.mirror.resume()
        followers = (gateway.callers, gateway.catalog, gateway.thumb_counts, gateway.battles)
        drain = Drain(settings.stop_grace_seconds)
        async with (
            _serving(drain.watching(application(gateway, ROUTES)), settings) as runner,
            AsyncExitStack() as router,
        ):
            port = settings.gateway_port or _USUAL_PORT
            await _listen(runner, settings.gateway_host, port, "gateway_port")
            if settings.endpoint_url or settings.serving == "process":
                await router.enter_async_context(_routing(gateway, drain))
            yield Service(
                routes=[],
                chores=[
                    Chore(gateway.battles.publish_stranded, settings.repair_seconds),
                    Chore(gateway.matchmaker.wake_one, _REPAIRS_A_TURN * settings.repair_seconds),
                ],
                daemons=[follower.mirror.follow for follower in followers],
                drain=drain.until_quiet,
                needs_bus=False,  # chats go on without it
            )


@asynccontextmanager
async def open_gateway(settings: Settings, state: State) -> AsyncIterator[Gateway]:
    keys, thumbs = await Keys.open(state.link), await Thumbs.open(state.link)
    async with (
        open_chat_models(settings, state, Traffic().meter) as models,
        open_store(settings, state.installation) as store,
        aclosing(Index()) as index,
    ):
        catalog = Catalog(state, index)
        yield Gateway(
            settings=settings,
            state=state,
            store=store,
            keys=keys,
            callers=Callers(keys, settings),
            catalog=catalog,
            quota=await Quota.open(state, catalog, settings.live_models_per_developer),
            models=models,
            matchmaker=Matchmaker(catalog, models, state.records),
            battles=await Battles.open(state.link, state.records),
            comparisons=await Comparisons.open(state),
            thumbs=thumbs,
            thumb_counts=ThumbCounts(thumbs, index),
        )


@asynccontextmanager
async def _routing(gateway: Gateway, drain: Drain) -> AsyncIterator[None]:
    """Listens for records' endpoints, and announces where."""
    settings, announced = gateway.settings, gateway.state.router
    async with open_session(pooled=not settings.on_cluster) as session:
        router = Router(gateway.catalog, gateway.models, session)
        app = drain.watching(router_application(router, settings.max_body_bytes))
        async with _serving(app, settings) as runner:
            if url := settings.endpoint_url:
                port = settings.endpoint_port or _USUAL_ENDPOINT_PORT
                await _listen(runner, settings.gateway_host, port, "endpoint_port")
            else:
                port = await _listen_on_loopback(
                    runner, settings.endpoint_port, await announced.url()
                )
                url = f"http://{_LOOPBACK}:{port}"
            await announced.announce(url)
            yield


async def _listen_on_loopback(runner: web.AppRunner, port: int | None, last_url: str | None) -> int:
    """If it can, where the last gateway did, so that endpoints stay as they are."""
    if port is None and last_url:
        with suppress(BlockedError):
            return await _listen(runner, _LOOPBACK, urlsplit(last_url).port or 0, "endpoint_port")
    return await _listen(runner, _LOOPBACK, port or 0, "endpoint_port")


@asynccontextmanager
async def _serving(app: web.Application, settings: Settings) -> AsyncIterator[web.AppRunner]:
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,  # a caller who leaves frees the model
        shutdown_timeout=0.1 + min(1, settings.stop_grace_seconds / 2),  # the drain came first
    )
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, host: str, port: int, setting: str) -> int:
    """Returns the port, which is a free one for 0."""
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        known = error.errno in errno.errorcode
        cause = os.strerror(error.errno) if error.errno and known else error.strerror or error
        raise BlockedError(
            "cannot_listen",
            f"The gateway cannot listen on {host}:{port}: {cause}. "
            f"Change gateway_host or {setting}.",
        ) from error
    port = int(runner.addresses[-1][1])
    log.info("Listening.", host=host, port=port)
    return port


def _quotes_no_request(entry: logging.LogRecord) -> bool:
    """aiohttp logs a malformed header in full, such as a key with a stray carriage return."""
    return not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError))
