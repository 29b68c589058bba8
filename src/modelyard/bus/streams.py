"""Append-only streams: writing once, and reading in order."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial

import nats.errors
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api

from modelyard.bus.link import Link
from modelyard.errors import PermanentError

_BATCH = 256
_HEADER_BYTES = 512


def check_size(link: Link, what: str, body: bytes) -> None:
    """nats-py leaves headers out of its own check, and the server then closes the connection."""
    if len(body) > (most := link.nats.max_payload - _HEADER_BYTES):
        raise PermanentError(
            "too_large",
            f"{what} would have {len(body):,} bytes, and NATS takes {most:,} in one message. "
            "The operator can raise its max_payload.",
        )


@dataclass(frozen=True)
class Stream:
    link: Link
    name: str

    async def append(self, subject: str, body: bytes, *, message_id: str) -> int:
        """Store a message, unless one with this id just was. Returns its sequence."""
        check_size(self.link, f"A message on {subject}", body)
        publish = partial(
            self.link.jetstream.publish, subject, body, headers={"Nats-Msg-Id": message_id}
        )
        return (await self.link.patiently(publish)).seq

    async def last_sequence(self) -> int:
        info = await self.link.patiently(partial(self.link.jetstream.stream_info, self.name))
        return info.state.last_seq

    async def read(
        self, subject: str | None = None, *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[Msg]:
        """The messages past sequence `after`, in order and with no gap, across reconnects."""
        jetstream = self.link.jetstream
        while True:
            config = api.ConsumerConfig(
                filter_subject=subject,
                deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
                opt_start_seq=after + 1,
                ack_policy=api.AckPolicy.NONE,
                inactive_threshold=30,
                mem_storage=True,
                num_replicas=1,
            )
            info = await self.link.patiently(partial(jetstream.add_consumer, self.name, config))
            reader = await jetstream.pull_subscribe_bind(info.name, self.name)
            try:
                async for message in _unbroken(reader, info.num_pending or 0, follow=follow):
                    after = message.metadata.sequence.stream
                    yield message
            except (TimeoutError, nats.errors.Error):
                continue  # a new consumer takes up after the last message seen
            else:
                return
            finally:
                await self._discard(reader, info.name)

    async def _discard(self, reader: JetStreamContext.PullSubscription, consumer: str) -> None:
        # The answer is not awaited: an idle consumer expires anyway.
        with contextlib.suppress(nats.errors.Error):
            await reader.unsubscribe()
            await self.link.nats.publish(
                f"{api.DEFAULT_PREFIX}.CONSUMER.DELETE.{self.name}.{consumer}",
                reply=self.link.nats.new_inbox(),
            )


async def _unbroken(
    reader: JetStreamContext.PullSubscription, pending: int, *, follow: bool
) -> AsyncGenerator[Msg]:
    """A consumer's messages. Raises as soon as one has been lost on the way."""
    seen = 0
    while pending or follow:
        try:
            # Asking for no more than is there keeps a fetch from waiting to fill its batch.
            messages = await reader.fetch(max(1, min(pending, _BATCH)), timeout=3)
        except TimeoutError:
            info = await reader.consumer_info()
            if info.delivered is not None and info.delivered.consumer_seq != seen:
                raise
            pending = info.num_pending or 0
            continue
        for message in messages:
            seen += 1
            if message.metadata.sequence.consumer != seen:
                raise nats.errors.Error("a message was lost")
            pending = message.metadata.num_pending
            yield message
