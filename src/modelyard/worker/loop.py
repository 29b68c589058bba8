"""Pulls a service's events, no more at a time than it can start, until it is told to stop."""

import asyncio
import contextlib
from typing import NoReturn

import structlog

from modelyard.bus.consumers import Consumer, consumer_name
from modelyard.bus.link import ping_subject
from modelyard.errors import ModelyardError
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.system.tasks import guarded, stop
from modelyard.worker import Chore, Route, Service, StageRoute, metrics
from modelyard.worker.deliveries import Deliveries
from modelyard.worker.stages import StageRunner

log = structlog.get_logger()

_HAND_BACK_SECONDS = 5


class Worker:
    """One replica of one service."""

    def __init__(self, name: str, service: Service, state: State, settings: Settings) -> None:
        self.is_pulling = False
        self.needs_bus = service.needs_bus
        self._name = name
        self._service = service
        self._state = state
        self._settings = settings
        self._handing_back = asyncio.Event()
        most = service.stages_at_once
        room = asyncio.Semaphore(most) if most else contextlib.nullcontext()
        self._deliveries = Deliveries(
            state, settings, StageRunner(state, settings, self._handing_back, room)
        )
        self._jobs: set[asyncio.Task[None]] = set()

    async def run(self, stopping: asyncio.Event) -> None:
        """Work until `stopping` is set. Then let jobs finish briefly, and hand back the rest."""
        for route in self._service.routes:
            await self._consumer(route).declare()
        async with self._state.link.answering(ping_subject(self._name), _pong):
            self.is_pulling = True
            log.info("Ready.")
            try:
                await guarded(
                    self._until_drained(stopping),
                    self._state.link.until_closed(),
                    *(self._pull(route) for route in self._service.routes),
                    *(_repeat(chore) for chore in self._service.chores),
                    *(daemon() for daemon in self._service.daemons),
                )
                await self._jobs_ended(self._settings.stop_grace_seconds)
                self._handing_back.set()
                await self._jobs_ended(_HAND_BACK_SECONDS)
            finally:
                await stop(self._jobs)

    async def _until_drained(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        if self._service.drain:
            await self._service.drain()

    async def backlog(self) -> dict[str, int]:
        """How many events each consumer has left, over all replicas."""
        consumers = map(self._consumer, self._service.routes)
        return {c.name: left for c in consumers if (left := await c.backlog()) is not None}

    def _consumer(self, route: Route) -> Consumer:
        stage, subject = route.stage if isinstance(route, StageRoute) else None, route.event.subject
        name = consumer_name(self._name, subject, stage)
        return Consumer(self._state.events, name, subject, self._settings.lease_seconds)

    async def _pull(self, route: Route) -> NoReturn:
        slots = asyncio.Semaphore(route.slots)
        async with contextlib.aclosing(self._consumer(route).deliveries()) as deliveries:
            while True:
                await slots.acquire()
                job = asyncio.create_task(self._deliveries.handle(route, await anext(deliveries)))
                self._jobs.add(job)
                job.add_done_callback(self._jobs.discard)
                job.add_done_callback(lambda _: slots.release())

    async def _jobs_ended(self, seconds: float) -> None:
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=seconds)


async def _pong(ping: bytes) -> bytes:
    return ping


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
