"""Append-only streams: writing once, reading in order, and copying whole."""

import asyncio
import base64
import contextlib
import hashlib
import json
import math
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import nats.errors
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError

from modelyard.bus.link import FullError, Link, is_out_of_room, staying_cancelled
from modelyard.errors import PermanentError, TemporaryError

T = TypeVar("T")

_BATCH = 256
_HEADER_BYTES = 512
_NO_SUCH_STREAM, _COPY_UNDER_WAY = 10059, 10158
_COPY_SECONDS = 600  # the server answers the last chunk only once it has unpacked them all


def check_size(link: Link, what: str, body: bytes) -> None:
    """nats-py leaves headers out of its own check, and the server then closes the connection."""
    if len(body) > (most := link.nats.max_payload - _HEADER_BYTES):
        raise PermanentError(
            "too_large",
            f"{what} would have {len(body):,} bytes, and NATS takes {most:,} in one message. "
            "The operator can raise its max_payload.",
        )


async def fetch(reader: JetStreamContext.PullSubscription, most: int, seconds: float) -> list[Msg]:
    """Raises TimeoutError if nothing has come.

    When a connection is lost just as a message arrives, nats-py 2.17 cancels the fetch after
    that message's, and lets the cancellation out as if it were the caller's.
    """
    try:
        with staying_cancelled():
            return await reader.fetch(most, timeout=seconds)
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise TimeoutError from error


class RewoundError(TemporaryError):
    def __init__(self, stream: str) -> None:
        super().__init__(
            "bus_rewound",
            f"NATS has lost the end of {stream}, as it can in a power cut unless it syncs. "
            "What was read from there no longer holds, so start again.",
        )


@dataclass(frozen=True)
class Stream:
    link: Link
    name: str

    async def append(self, subject: str, body: bytes, *, message_id: str) -> int:
        """Store a message, unless one with this id just was. Returns its sequence.

        A cluster takes it for a duplicate of a copy that it has yet to store, and may lose. It is
        then sent under another id, since twice is harmless.
        """
        check_size(self.link, f"A message on {subject}", body)
        headers = {"Nats-Msg-Id": message_id}
        publish = partial(self.link.jetstream.publish, subject, body, headers=headers)
        while True:
            try:
                if sequence := (await self.writing(publish)).seq:  # 2.10 says it with a 0
                    return sequence
            except APIError as error:
                if error.err_code != _COPY_UNDER_WAY:
                    raise
            headers["Nats-Msg-Id"] += "+"

    async def writing(self, write: Callable[[], Awaitable[T]]) -> T:
        """As `Link.patiently`, but a server that is out of room is told from one that is away."""
        is_only_reading = False

        async def attempt() -> T:
            nonlocal is_only_reading
            try:
                return await write()
            except APIError as error:
                if error.err_code == _NO_SUCH_STREAM:
                    raise NoStreamResponseError from error
                if not is_out_of_room(error):
                    raise
                cause = f"more in {self.name} ({error.description})"
                raise FullError(self.link.address, cause) from error
            except TimeoutError as error:
                # After a failed write, later servers than 2.10 answer only reads of the stream.
                was_only_reading, is_only_reading = is_only_reading, False
                with contextlib.suppress(NotFoundError):
                    info = await self.link.jetstream.stream_info(self.name)
                    is_only_reading = (info.config.num_replicas or 1) == 1
                if not (was_only_reading and is_only_reading):
                    raise
                cause = f"more in {self.name} (it answers no write, as after a full disk)"
                raise FullError(self.link.address, cause) from error

        return await self.link.patiently(attempt)

    async def message(self, **which: Any) -> api.RawStreamMsg | None:
        """By the fields of JetStream's STREAM.MSG.GET, which only the stream's leader answers."""
        subject = f"{api.DEFAULT_PREFIX}.STREAM.MSG.GET.{self.name}"
        try:
            answer = await self._reading(partial(self._ask, subject, json.dumps(which).encode(), 3))
        except NotFoundError:
            return None
        found = answer["message"]
        body = base64.b64decode(found.get("data") or "")
        return api.RawStreamMsg(found["subject"], found["seq"], body, time=found["time"])

    async def stamp(self, sequence: int) -> str | None:
        """Tells the message that has this sequence from any other that has had it."""
        if not sequence or (message := await self.message(seq=sequence)) is None:
            return None
        return hashlib.sha256(f"{message.time}".encode() + (message.data or b"")).hexdigest()[:12]

    async def config(self) -> api.StreamConfig:
        return (await self._info()).config

    async def last_sequence(self) -> int:
        return (await self._info()).state.last_seq

    async def count(self) -> int:
        return (await self._info()).state.messages

    async def copies(self) -> tuple[int, list[str]]:
        """How many are kept, and the servers whose copy is offline."""
        info = await self._info()
        peers = (info.cluster and info.cluster.replicas) or ()
        return info.config.num_replicas or 1, [str(peer.name) for peer in peers if peer.offline]

    async def delete(self) -> None:
        await self.link.jetstream.delete_stream(self.name)

    async def read(
        self, subject: str | None = None, *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[Msg]:
        """The messages past sequence `after`, in order and with no gap, across reconnects.

        Raises RewoundError if NATS has lost one that was read.
        """
        jetstream, is_resuming = self.link.jetstream, False
        last: Msg | api.RawStreamMsg | None
        last = await self.message(seq=after) if follow and after else None
        end = math.inf

        async def lags() -> bool:
            """NATS gives the consumer to any replica, which knows only of its own messages."""
            nonlocal end
            if not (info.cluster and info.cluster.name):
                return False
            end = end if follow else min(end, await self.last_sequence())
            following = partial(self.message, seq=after + 1, next_by_subj=subject or ">")
            return after < end and await following() is not None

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
            info = await self._reading(partial(jetstream.add_consumer, self.name, config))
            reader = await jetstream.pull_subscribe_bind(info.name, self.name)
            try:
                if is_resuming and after and not await self._still_has(after, last):
                    raise RewoundError(self.name)
                async for message in _unbroken(reader, info.num_pending or 0, lags, follow=follow):
                    if message.metadata.sequence.stream > after:  # such a replica starts early
                        after, last = message.metadata.sequence.stream, message
                        yield message
            except (TimeoutError, nats.errors.Error):
                is_resuming = True  # a new consumer takes up after the last message seen
            else:
                return
            finally:
                await self._discard(reader, info.name)

    async def describe(self) -> dict[str, Any]:
        """Its `config` and `state` in the server's own words, as `restore` takes them."""
        info = await self._ask(f"{api.DEFAULT_PREFIX}.STREAM.INFO.{self.name}")
        return {"config": info["config"], "state": info["state"]}

    async def snapshot(self) -> AsyncGenerator[bytes]:
        """The server's own copy, which keeps sequences, times and the consumers' places."""
        inbox = self.link.nats.new_inbox()
        chunks = await self.link.nats.subscribe(inbox)
        try:
            request = json.dumps({"deliver_subject": inbox}).encode()
            await self._ask(f"{api.DEFAULT_PREFIX}.STREAM.SNAPSHOT.{self.name}", request)
            while (chunk := await chunks.next_msg(timeout=30)).data:
                yield chunk.data
                if chunk.reply:
                    await self.link.nats.publish(chunk.reply)
            if (status := (chunk.headers or {}).get("Status", "204")) != "204":
                raise APIError(code=int(status), description="the snapshot was cut short")
        finally:
            with contextlib.suppress(nats.errors.Error):
                await chunks.unsubscribe()

    async def restore(self, description: dict[str, Any], snapshot: AsyncIterable[bytes]) -> None:
        request = json.dumps(description).encode()
        begun = await self._ask(f"{api.DEFAULT_PREFIX}.STREAM.RESTORE.{self.name}", request)
        async for chunk in snapshot:
            await self._ask(begun["deliver_subject"], chunk)
        await self._ask(begun["deliver_subject"], seconds=_COPY_SECONDS)

    async def _still_has(self, sequence: int, read: Msg | api.RawStreamMsg | None) -> bool:
        if read and (kept := await self.message(seq=sequence)):
            return (kept.subject, kept.data) == (read.subject, read.data)
        return sequence <= await self.last_sequence()  # it has been replaced, or has expired

    async def _info(self) -> api.StreamInfo:
        return await self._reading(partial(self.link.jetstream.stream_info, self.name))

    async def _reading(self, read: Callable[[], Awaitable[T]]) -> T:
        """A server that has started on a full disk says that it has no such stream."""

        async def attempt() -> T:
            try:
                return await read()
            except NotFoundError as error:
                if error.err_code == _NO_SUCH_STREAM:
                    raise NoStreamResponseError from error
                raise

        return await self.link.patiently(attempt)

    async def _ask(self, subject: str, body: bytes = b"", seconds: float = 30) -> dict[str, Any]:
        reply = (await self.link.nats.request(subject, body, timeout=seconds)).data
        if reply.startswith(b"-ERR"):
            raise APIError(description=reply.decode(errors="replace"))
        answer: dict[str, Any] = json.loads(reply or b"{}")
        if "error" in answer:
            APIError.from_error(answer["error"])
        return answer

    async def _discard(self, reader: JetStreamContext.PullSubscription, consumer: str) -> None:
        # The answer is not awaited: an idle consumer expires anyway.
        with contextlib.suppress(nats.errors.Error):
            await reader.unsubscribe()
            await self.link.nats.publish(
                f"{api.DEFAULT_PREFIX}.CONSUMER.DELETE.{self.name}.{consumer}",
                reply=self.link.nats.new_inbox(),
            )


async def _unbroken(
    reader: JetStreamContext.PullSubscription,
    pending: int,
    lags: Callable[[], Awaitable[bool]],
    *,
    follow: bool,
) -> AsyncGenerator[Msg]:
    """A consumer's messages. Raises as soon as one has been lost, or its replica stays behind."""
    seen = 0
    while pending or follow or await lags():
        try:
            # Asking for no more than is there keeps a fetch from waiting to fill its batch.
            messages = await fetch(reader, max(1, min(pending, _BATCH)), seconds=3)
        except TimeoutError:
            with staying_cancelled():
                info = await reader.consumer_info()
            if info.delivered is not None and info.delivered.consumer_seq != seen:
                raise
            if not (pending := info.num_pending or 0) and await lags():
                raise
            continue
        for message in messages:
            seen += 1
            if message.metadata.sequence.consumer != seen:
                raise nats.errors.Error("a message was lost")
            pending = message.metadata.num_pending
            yield message
