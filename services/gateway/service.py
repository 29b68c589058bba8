"""Puts the gateway's parts together, and has them listen."""

import errno
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import structlog
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from modelyard.errors import BlockedError
from modelyard.inference.models import open_chat_models
from modelyard.services.gateway.callers import Callers
from modelyard.services.gateway.calls import Gateway
from modelyard.services.gateway.catalog import Catalog
from modelyard.services.gateway.index import Index
from modelyard.services.gateway.matchmaker import Matchmaker
from modelyard.services.gateway.quota import Quota
from modelyard.services.gateway.routes import ROUTES
from modelyard.services.gateway.routing import application
from modelyard.services.gateway.thumb_counts import ThumbCounts
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.battles import Battles
from modelyard.state.feedback import Thumbs
from modelyard.state.keys import Keys
from modelyard.state.votes import Votes
from modelyard.stores.opening import open_store
from modelyard.worker import Chore, Service

log = structlog.get_logger()

_USUAL_PORT = 8080


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with open_gateway(settings, state) as gateway:
        await gateway.callers.mirror.catch_up()
        await gateway.catalog.mirror.resume()
        followers = (gateway.callers, gateway.catalog, gateway.thumb_counts, gateway.battles)
        async with _listening(application(gateway, ROUTES), settings):
            yield Service(
                routes=[],
                chores=[Chore(gateway.battles.publish_stranded, settings.repair_seconds)],
                daemons=[follower.mirror.follow for follower in followers],
            )


@asynccontextmanager
async def open_gateway(settings: Settings, state: State) -> AsyncIterator[Gateway]:
    keys, thumbs = await Keys.open(state.link), await Thumbs.open(state.link)
    async with (
        open_chat_models(settings, state) as models,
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
            matchmaker=Matchmaker(catalog, models),
            battles=await Battles.open(state.link, state.records),
            votes=await Votes.open(state.link),
            thumbs=thumbs,
            thumb_counts=ThumbCounts(thumbs, index),
        )


@asynccontextmanager
async def _listening(app: web.Application, settings: Settings) -> AsyncIterator[None]:
    host, port = settings.gateway_host, settings.gateway_port or _USUAL_PORT
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,  # a caller who leaves frees the model
        shutdown_timeout=max(0.1, settings.stop_grace_seconds / 2),  # aiohttp waits it out twice
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except OSError as error:
            known = error.errno in errno.errorcode
            cause = os.strerror(error.errno) if error.errno and known else error.strerror or error
            raise BlockedError(
                "cannot_listen",
                f"The gateway cannot listen on {host}:{port}: {cause}. "
                "Change gateway_host or gateway_port.",
            ) from error
        log.info("Listening.", host=host, port=port)
        yield
    finally:
        await runner.cleanup()


def _quotes_no_request(entry: logging.LogRecord) -> bool:
    """aiohttp logs a malformed header in full, such as a key with a stray carriage return."""
    return not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError))
