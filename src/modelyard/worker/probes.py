"""Answers `/healthz`, `/readyz` and `/metrics` for a service's process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from modelyard.bus.link import Link
from modelyard.errors import PermanentError
from modelyard.settings import Settings
from modelyard.worker import metrics
from modelyard.worker.loop import Worker

log = structlog.get_logger()

_SCRAPE_SECONDS = 2


@dataclass
class Health:
    """What the process has achieved so far, which it fills in as it starts."""

    stopping: asyncio.Event
    link: Link | None = None
    worker: Worker | None = None
    failed_checks: list[str] = field(default_factory=lambda: ["The checks have not run yet."])

    def problems(self) -> list[str]:
        if self.stopping.is_set():
            return ["The service is stopping."]
        needs_bus = self.worker is None or self.worker.needs_bus
        if self.link is None or (needs_bus and not self.link.is_connected):
            return ["The service is not connected to NATS."]
        if needs_bus and self.link.full:
            return [self.link.full]
        if self.worker is None or not self.worker.is_pulling:
            return ["The service is starting."]
        return self.failed_checks


@contextlib.asynccontextmanager
async def serving_probes(health: Health, settings: Settings) -> AsyncIterator[None]:
    async def alive(_: web.Request) -> web.Response:
        """Only a stuck event loop fails this: no restart would cure an outage of NATS or S3."""
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        problems = health.problems()
        text = "\n".join(problems or ["ok"]) + "\n"
        return web.Response(status=503 if problems else 200, text=text)

    async def scrape(_: web.Request) -> web.Response:
        metrics.BACKLOG.clear()  # what cannot be measured now is left out
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SCRAPE_SECONDS):
                backlog = await health.worker.backlog() if health.worker else {}
            for consumer, events in backlog.items():
                metrics.BACKLOG.labels(consumer).set(events)
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    application = web.Application()
    for path, handler in {"/healthz": alive, "/readyz": ready, "/metrics": scrape}.items():
        application.router.add_get(path, handler)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await _listen(runner, settings.metrics_host, settings.metrics_port)
        yield
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise PermanentError(
            "port_unusable",
            f"Cannot serve probes and metrics on {host}:{port}: {error.strerror}. "
            "Change metrics_host or metrics_port; port 0 takes a free one.",
        ) from error
    log.info("Serving probes and metrics.", host=host, port=runner.addresses[0][1])
