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

from modelyard.bus.streams import Stream, fetch

log = structlog.get_logger()


def consumer_name(service: str, subject: str, stage: str | None = None) -> str:
    return "_".join(filter(None, (service, subject.replace(".", "_"), stage)))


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
        link = self.stream.link
        await link.patiently(partial(link.jetstream.add_consumer, self.stream.name, config))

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

        async def ask() -> list[Msg]:
            with contextlib.suppress(TimeoutError):
                return await fetch(reader, 1, seconds=5)
            return []

        try:
            while True:
                try:
                    for message in await link.patiently(ask):
                        yield Delivery(message)
                except nats.errors.Error as error:
                    log.warning("A fetch failed.", subject=self.subject, reason=str(error))
                    await asyncio.sleep(1)
                    await self.declare()
        finally:
            with contextlib.suppress(nats.errors.Error):
                await reader.unsubscribe()  # or the open fetch could still take a message
