"""Puts the gateway's parts together, and has them listen."""

import errno
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import structlog
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from modelyard.bus import Bus
from modelyard.bus.battles import Battles
from modelyard.bus.feedback import Thumbs
from modelyard.bus.keys import Keys
from modelyard.bus.votes import Votes
from modelyard.chat_models import open_chat_models
from modelyard.errors import BlockedError
from modelyard.prompts.completions import open_session
from modelyard.services.gateway.callers import Callers
from modelyard.services.gateway.calls import Gateway
from modelyard.services.gateway.catalog import Catalog
from modelyard.services.gateway.index import Index
from modelyard.services.gateway.inference import Inference
from modelyard.services.gateway.matchmaker import Matchmaker
from modelyard.services.gateway.quota import Quota
from modelyard.services.gateway.routes import ROUTES
from modelyard.services.gateway.routing import application
from modelyard.services.gateway.thumb_counts import ThumbCounts
from modelyard.settings import Settings
from modelyard.worker import Chore, Service

log = structlog.get_logger()

_USUAL_PORT = 8080


@asynccontextmanager
async def open_service(settings: Settings, bus: Bus) -> AsyncIterator[Service]:
    async with open_gateway(settings, bus) as gateway:
        mirrors = (gateway.callers.mirror, gateway.catalog.mirror, gateway.thumb_counts.mirror)
        for mirror in mirrors:
            await mirror.catch_up()
        async with _listening(application(gateway, ROUTES), settings):
            yield Service(
                routes=[],
                chores=[
                    Chore(gateway.inference.note_requests, seconds=0.25),
                    Chore(gateway.battles.publish_stranded, settings.repair_seconds),
                ],
                daemons=[mirror.follow for mirror in (*mirrors, gateway.battles.mirror)],
            )


@asynccontextmanager
async def open_gateway(settings: Settings, bus: Bus) -> AsyncIterator[Gateway]:
    keys, thumbs = await Keys.open(bus.link), await Thumbs.open(bus.link)
    async with (
        open_session() as session,
        open_chat_models(settings, bus) as models,
        aclosing(Index()) as index,
    ):
        catalog = Catalog(bus, index)
        inference = Inference(models, session, bus.activity, settings.request_timeout_seconds)
        yield Gateway(
            settings=settings,
            bus=bus,
            keys=keys,
            callers=Callers(keys, settings),
            catalog=catalog,
            quota=await Quota.open(bus, catalog, settings.live_models_per_developer),
            inference=inference,
            matchmaker=Matchmaker(catalog, inference),
            battles=await Battles.open(bus.link, bus.records),
            votes=await Votes.open(bus.link),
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
