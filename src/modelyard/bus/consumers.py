"""A durable consumer of one subject, whose messages the replicas of a service share."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial

import nats.errors
import structlog
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError, ServiceUnavailableError

from modelyard.bus.streams import Stream, fetch

log = structlog.get_logger()


def consumer_name(service: str, subject: str, stage: str | None = None) -> str:
    return "_".join(filter(None, (service, subject.replace(".", "_"), stage)))


@dataclass(frozen=True)
class Position:
    subject: str
    done: int
    """The sequence up to which every message has been acknowledged."""
    unanswered: int
    undelivered: int
    is_pulled: bool


async def positions(stream: Stream) -> dict[str, Position]:
    """Of each durable consumer, by its name."""
    link = stream.link
    return {
        info.name: Position(
            info.config.filter_subject or "",
            info.ack_floor.stream_seq if info.ack_floor else 0,
            info.num_ack_pending or 0,
            info.num_pending or 0,
            bool(info.num_waiting),
        )
        for info in await link.patiently(partial(link.jetstream.consumers_info, stream.name))
        if info.config.durable_name
    }


class Delivery:
    """A failure to answer is passed over, since the message then only comes again."""

    def __init__(self, message: Msg) -> None:
        self.subject, self.body = message.subject, message.data
        self.sequence, self.count = message.metadata.sequence.stream, message.metadata.num_delivered
        self._message = message

    async def finish(self, again_in: float | None) -> None:
        with contextlib.suppress(nats.errors.Error):
            await (self._message.ack() if again_in is None else self._message.nak(delay=again_in))

    async def keep(self) -> None:
        with contextlib.suppress(nats.errors.Error):
            await self._message.in_progress()


@dataclass(frozen=True)
class Consumer:
    stream: Stream
    name: str
    subject: str
    """Only one, because nats-server 2.9 ignores a list of filters."""
    lease_seconds: float

    async def declare(self) -> None:
        config = api.ConsumerConfig(
            durable_name=self.name,
            filter_subject=self.subject,
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=self.lease_seconds,
            max_ack_pending=-1,  # messages that wait must not hold up those behind them
        )
        link, name = self.stream.link, self.stream.name
        add = partial(self.stream.writing, partial(link.jetstream.add_consumer, name, config))
        delivered = (await add()).delivered
        if delivered and delivered.stream_seq > await self.stream.last_sequence():
            # It would pass over the next events, which get the sequences of the lost ones.
            log.warning("NATS has lost its latest events. Reading all again.", consumer=self.name)
            with contextlib.suppress(NotFoundError):
                await link.patiently(partial(link.jetstream.delete_consumer, name, self.name))
            await add()

    async def backlog(self) -> int | None:
        """How many messages no replica has finished with, if NATS tells."""
        with contextlib.suppress(TimeoutError, nats.errors.Error):
            info = await self.stream.link.jetstream.consumer_info(self.stream.name, self.name)
            return (info.num_pending or 0) + (info.num_ack_pending or 0)
        return None

    async def deliveries(self) -> AsyncGenerator[Delivery]:
        """Each is fetched only when it is asked for."""
        link = self.stream.link
        reader = await link.jetstream.pull_subscribe_bind(self.name, self.stream.name)

        reconnects = link.reconnects

        async def ask() -> list[Msg] | None:
            """None if the consumer is gone, or NATS is not yet back."""
            try:
                return await fetch(reader, 1, seconds=5)
            except TimeoutError:
                return []
            except ServiceUnavailableError:
                return None

        try:
            while True:
                try:
                    messages = await link.patiently(ask)
                except nats.errors.Error as error:
                    log.warning("A fetch failed.", subject=self.subject, reason=str(error))
                    messages = None
                for message in messages or ():
                    yield Delivery(message)
                if messages is None or reconnects != link.reconnects:
                    reconnects = link.reconnects
                    await asyncio.sleep(0.5 if messages is None else 0)
                    await self.declare()
        finally:
            with contextlib.suppress(nats.errors.Error):
                await reader.unsubscribe()  # or the open fetch could still take a message
