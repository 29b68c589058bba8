"""What happens to one delivered event. This is the only place that acks."""

import asyncio
from dataclasses import dataclass
from typing import NoReturn

import structlog

from modelyard.bus.consumers import Delivery
from modelyard.errors import BusyError, ModelyardError
from modelyard.schemas.events import Event, Request, parse_event
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.intake import Envelope
from modelyard.system.tasks import guarded
from modelyard.worker import Reaction, Route, metrics
from modelyard.worker.setbacks import backoff
from modelyard.worker.stages import StageRunner

log = structlog.get_logger()

# A request can overtake the admission, or the other request, that it depends on.
_REQUEST_TRIES = 7
_REQUEST_PAUSE = 0.5


@dataclass(frozen=True)
class Deliveries:
    state: State
    settings: Settings
    stages: StageRunner

    async def handle(self, route: Route, message: Delivery) -> None:
        """Ack the event once all that follows from it is committed; else have it come again."""
        structlog.contextvars.bind_contextvars(subject=message.subject)
        try:
            again_in = await guarded(self._act(route, message), self._heartbeat(message))
            outcome = "done" if again_in is None else "again"
        except Exception as error:
            outcome = "error"
            if isinstance(error, ModelyardError):
                log.warning("The event must wait, and will come again.", reason=error.message)
            else:
                log.exception("The event could not be handled, and will come again.")
            again_in = backoff(message.count, self.settings.max_backoff_seconds)
        metrics.EVENTS.labels(message.subject, outcome).inc()
        await message.finish(again_in)

    async def _act(self, route: Route, message: Delivery) -> float | None:
        deliveries = message.count
        envelope = Envelope(message.subject, message.body, message.sequence)
        try:
            event = parse_event(route.event, message.body)
        except ValueError as mistake:
            # What a later release has sent, or has accepted, is left to a replica that knows it.
            later = envelope.is_of_a_later_release and not issubclass(route.event, Request)
            if later or not (await self.state.intake.reject(envelope, str(mistake))).refusal:
                log.warning("Left an event to a later release.", reason=str(mistake))
                return backoff(deliveries, self.settings.max_backoff_seconds)
            log.warning("Rejected an event.", reason=str(mistake))
            return None
        if isinstance(event, Request):
            final = deliveries >= _REQUEST_TRIES
            receipt = await self.state.intake.accept(envelope, event, final=final)
            if receipt is None:
                return _REQUEST_PAUSE
            if receipt.refusal is not None:
                log.warning("Rejected a request.", reason=receipt.refusal)
                return None
            event = event.model_copy(update={"submission_id": receipt.submission_id})
        structlog.contextvars.bind_contextvars(submission_id=event.submission_id)
        return await self._dispatch(route, event, deliveries)

    async def _dispatch(self, route: Route, event: Event, deliveries: int) -> float | None:
        if isinstance(route, Reaction):
            return await self._react(route, event, deliveries)
        record = await self.state.records.get(event.submission_id or "")
        if record is None:
            log.warning("Dropped an event of a submission that has no record.")
            return None
        if deliveries > 1:  # an earlier delivery may have died between commit and publish
            await self.state.records.send_outbox(record)
        # A request is judged when it is applied. After that it is only a reason to look.
        generation = record.generation if isinstance(event, Request) else event.generation
        if not record.is_due(route.stage, generation):
            log.debug("Dropped an event whose stage is not due.")
            return None
        structlog.contextvars.bind_contextvars(stage=route.stage, generation=generation)
        return await self.stages.run(route, record, deliveries)

    async def _react(self, route: Reaction, event: Event, deliveries: int) -> float | None:
        try:
            if route.handler is not None:
                await guarded(route.handler(event), self.stages.until_handing_back())
        except BusyError:
            pause = backoff(deliveries, self.settings.max_backoff_seconds)
            return 0 if self.stages.handing_back.is_set() else pause
        return None

    async def _heartbeat(self, message: Delivery) -> NoReturn:
        while True:
            await asyncio.sleep(self.settings.lease_seconds / 5)
            await message.keep()
