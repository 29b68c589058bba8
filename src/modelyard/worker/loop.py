"""Pulls a service's events, no more at a time than it can start, until it is told to stop."""

import asyncio
import contextlib
from functools import partial
from typing import NoReturn

import nats.errors
import structlog
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api

from modelyard.bus import Bus
from modelyard.bus.link import ping_subject
from modelyard.bus.streams import fetch
from modelyard.errors import ModelyardError, TemporaryError
from modelyard.settings import Settings
from modelyard.tasks import guarded, stop
from modelyard.worker import Chore, Route, Service, StageRoute, metrics
from modelyard.worker.deliveries import Deliveries
from modelyard.worker.stages import StageRunner

log = structlog.get_logger()

_HAND_BACK_SECONDS = 5


class Worker:
    """One replica of one service."""

    def __init__(self, name: str, service: Service, bus: Bus, settings: Settings) -> None:
        self.is_pulling = False
        self._name = name
        self._service = service
        self._bus = bus
        self._settings = settings
        self._handing_back = asyncio.Event()
        self._deliveries = Deliveries(bus, settings, StageRunner(bus, settings, self._handing_back))
        self._jobs: set[asyncio.Task[None]] = set()

    async def run(self, stopping: asyncio.Event) -> None:
        """Work until `stopping` is set. Then let jobs finish briefly, and hand back the rest."""
        for route in self._service.routes:
            await self._declare(route)
        ping = await self._bus.link.nats.subscribe(ping_subject(self._name), cb=_pong)
        self.is_pulling = True
        log.info("Ready.")
        try:
            await guarded(
                stopping.wait(),
                self._while_connected(),
                *(self._pull(route) for route in self._service.routes),
                *(_repeat(chore) for chore in self._service.chores),
                *(daemon() for daemon in self._service.daemons),
            )
            await self._jobs_ended(self._settings.stop_grace_seconds)
            self._handing_back.set()
            await self._jobs_ended(_HAND_BACK_SECONDS)
        finally:
            await stop(self._jobs)
            with contextlib.suppress(nats.errors.Error):
                await ping.unsubscribe()

    async def backlog(self) -> dict[str, int]:
        """How many events each consumer has left, over all replicas."""
        counts = {}
        for durable in map(self._durable, self._service.routes):
            info = await self._bus.link.jetstream.consumer_info(self._bus.events.name, durable)
            counts[durable] = (info.num_pending or 0) + (info.num_ack_pending or 0)
        return counts

    def _durable(self, route: Route) -> str:
        # One durable per subject, because nats-server 2.9 ignores a list of filters.
        stage = f"_{route.stage}" if isinstance(route, StageRoute) else ""
        return f"{self._name}_{route.event.subject.replace('.', '_')}{stage}"

    async def _declare(self, route: Route) -> None:
        config = api.ConsumerConfig(
            durable_name=self._durable(route),
            filter_subject=route.event.subject,
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=self._settings.lease_seconds,
            max_ack_pending=-1,  # events that wait must not hold up those behind them
        )
        link = self._bus.link
        await link.patiently(partial(link.jetstream.add_consumer, self._bus.events.name, config))

    async def _pull(self, route: Route) -> NoReturn:
        slots = asyncio.Semaphore(route.slots)
        jetstream = self._bus.link.jetstream
        reader = await jetstream.pull_subscribe_bind(self._durable(route), self._bus.events.name)
        try:
            while True:
                await slots.acquire()
                message = await self._next(route, reader)
                job = asyncio.create_task(self._deliveries.handle(route, message))
                self._jobs.add(job)
                job.add_done_callback(self._jobs.discard)
                job.add_done_callback(lambda _: slots.release())
        finally:
            with contextlib.suppress(nats.errors.Error):
                await reader.unsubscribe()  # or the open fetch could still take an event

    async def _next(self, route: Route, reader: JetStreamContext.PullSubscription) -> Msg:
        async def ask() -> list[Msg]:
            with contextlib.suppress(TimeoutError):
                return await fetch(reader, 1, seconds=5)
            return []

        while True:
            try:
                if messages := await self._bus.link.patiently(ask):
                    return messages[0]
            except nats.errors.Error as error:
                log.warning("A fetch failed.", subject=route.event.subject, reason=str(error))
                await asyncio.sleep(1)
                await self._declare(route)

    async def _while_connected(self) -> NoReturn:
        await self._bus.link.closed.wait()
        reason = self._bus.link.nats.last_error
        raise TemporaryError("bus_closed", f"NATS has closed the connection for good: {reason}.")

    async def _jobs_ended(self, seconds: float) -> None:
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=seconds)


async def _pong(message: Msg) -> None:
    await message.respond(b"")


async def _repeat(chore: Chore) -> NoReturn:
    complaint = None
    failing = metrics.CHORE_FAILING.labels(getattr(chore.work, "__qualname__", "chore"))
    while True:
        try:
            await chore.work()
            complaint = None
            failing.set(0)
        except ModelyardError as error:
            failing.set(1)
            if error.message != complaint:
                log.warning("A chore must wait.", reason=error.message)
            complaint = error.message
        except Exception:
            failing.set(1)
            log.exception("A chore has a bug.")
        await asyncio.sleep(chore.seconds)
