"""A service as a process of its own: its logging, connection, checks and signals."""

import asyncio
import contextlib
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NoReturn

import structlog

from modelyard.bus.link import Link
from modelyard.errors import BlockedError, TemporaryError
from modelyard.settings import Settings
from modelyard.state import State, create_layout
from modelyard.state.endpoints import find_bus
from modelyard.system.tasks import guarded
from modelyard.worker import Service, metrics
from modelyard.worker.checks import check_bus, check_needs
from modelyard.worker.loop import Worker
from modelyard.worker.probes import Health, serving_probes

log = structlog.get_logger()

_RECHECK_SECONDS = 10

OpenService = Callable[[Settings, State], AbstractAsyncContextManager[Service]]
"""Each service has one such function, which wires its handlers to what they need."""


async def serve(name: str, open_service: OpenService, settings: Settings) -> None:
    """Run the service until SIGINT or SIGTERM."""
    _set_up_logging(name, settings)
    stopping = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stopping.set)
    health = Health(stopping)
    metrics.READY.labels(name).set_function(lambda: not health.problems())
    try:
        async with serving_probes(health, settings):
            await guarded(
                _serve(name, open_service, settings, health), _overdue(stopping, settings)
            )
    except _OverdueError:
        log.warning("Stopped while still waiting for NATS or a job.")
    else:
        log.info("Stopped.")


async def _serve(name: str, open_service: OpenService, settings: Settings, health: Health) -> None:
    link = health.link = await _connect(name, settings, health.stopping)
    if link is None:
        return
    try:
        await _lay_out(link, settings)
        state = await State.open(link, settings)
        async with open_service(settings, state) as service:
            health.worker = Worker(name, service, state, settings)
            await guarded(health.worker.run(health.stopping), _check(name, state, settings, health))
    finally:
        await link.close()


async def _check(name: str, state: State, settings: Settings, health: Health) -> NoReturn:
    """Repeat the service's checks until all have passed. Until then it is not ready.

    It works all the same, so that each stage that is blocked says so on its own record.
    """
    said = set()
    while health.failed_checks:
        findings = [await check_bus(state)]
        findings += await check_needs([name], settings, state.installation)
        metrics.CHECK_FAILING.clear()
        for finding in findings:
            metrics.CHECK_FAILING.labels(finding.check).set(finding.result == "failed")
            if finding.result != "ok" and finding not in said:
                said.add(finding)
                log.warning("A check found trouble.", check=finding.check, reason=finding.message)
        health.failed_checks = [each.message for each in findings if each.result == "failed"]
        if health.failed_checks:
            await asyncio.sleep(min(_RECHECK_SECONDS, settings.max_backoff_seconds))
    log.info("All checks have passed.")
    while True:
        await asyncio.Event().wait()


async def _connect(name: str, settings: Settings, stopping: asyncio.Event) -> Link | None:
    url = find_bus(settings)
    complained = False
    while not stopping.is_set():
        try:
            return await Link.connect(settings, url, name=f"modelyard-{name}")
        except TemporaryError as error:
            if not complained:
                log.warning("Waiting for NATS.", reason=error.message)
            complained = True
            await asyncio.sleep(0.5)
    return None


async def _lay_out(link: Link, settings: Settings) -> None:
    """The servers of a new NATS cluster join one by one, so too few of them is no reason to end."""
    complained = False
    while True:
        try:
            return await create_layout(link, settings)
        except BlockedError as error:
            if not complained:
                log.warning("Waiting for NATS.", reason=error.message)
            complained = True
            await asyncio.sleep(1)


class _OverdueError(Exception):
    pass


async def _overdue(stopping: asyncio.Event, settings: Settings) -> NoReturn:
    await stopping.wait()
    await asyncio.sleep(settings.stop_grace_seconds + 7)
    raise _OverdueError


class _Lossy(structlog.WriteLogger):
    """Drops a line that cannot be written, so that a full disk stops no teardown."""

    def msg(self, message: str) -> None:
        with contextlib.suppress(OSError):
            super().msg(message)

    info = warning = error = exception = msg


def _set_up_logging(name: str, settings: Settings) -> None:
    renderer: structlog.typing.Processor = (
        structlog.processors.JSONRenderer()
        if settings.log_format == "json"
        # Plain tracebacks, because the rich ones show local variables, secrets among them.
        else structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
    )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Lossy(sys.stderr),
    )
    structlog.contextvars.bind_contextvars(service=name)
