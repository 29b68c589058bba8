"""The worker loop that every service runs, and what a service gives to it."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from modelyard.schemas.events import EVENTS, Event, StageDue
from modelyard.schemas.stages import STAGES, Change, Stage
from modelyard.worker.job import Job

__all__ = ["Chore", "Job", "Reaction", "Route", "Service", "StageRoute", "stage_routes"]

Handler = Callable[[Job], Coroutine[Any, Any, Change]]


@dataclass(frozen=True)
class StageRoute:
    """When `event` comes and `stage` is due, run `handler` and commit what it returns."""

    event: type[Event]
    stage: Stage
    handler: Handler
    slots: int = 1
    """How many of these events one replica works on at once."""


def stage_routes(service: str, **handlers: tuple[Handler, int]) -> list[StageRoute]:
    """The routes of the service's rows in the stage table. Each needs a handler and its slots."""
    events = {kind.subject: kind for kind in EVENTS}
    return [
        StageRoute(events[subject], stage, *handlers[stage])
        for stage, kind in STAGES.items()
        if kind.service == service
        for subject in (*kind.woken_by, StageDue.subject)
    ]


@dataclass(frozen=True)
class Reaction:
    """When `event` comes, call `handler`, if any. An outside request is applied first.

    If the handler raises BusyError, or its service stops, the event comes again.
    """

    event: type[Event]
    handler: Callable[[Any], Coroutine[Any, Any, None]] | None = None
    slots: int = 1


Route = StageRoute | Reaction


@dataclass(frozen=True)
class Chore:
    """Work that no event asks for: done at the start, and then every `seconds`."""

    work: Callable[[], Awaitable[None]]
    seconds: float


@dataclass(frozen=True)
class Service:
    routes: Sequence[Route]
    chores: Sequence[Chore] = ()
    daemons: Sequence[Callable[[], Coroutine[Any, Any, NoReturn]]] = ()
    """Run for as long as the service does. If one raises, the service ends."""
    drain: Callable[[], Awaitable[None]] | None = None
    """Of a service that answers requests: awaited once it is told to stop, while all still runs."""
    needs_bus: bool = True
    """Whether it is unready while NATS is away."""
    stages_at_once: int | None = None
    """A bound over all its routes. An event that has been fetched waits its turn."""
