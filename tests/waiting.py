"""Waits for a condition, never for a time."""

import asyncio
import inspect
import time

import psutil
from nats.js.errors import NotFoundError


async def eventually(condition, seconds=90):
    """The first true value of `condition()`, which may be async."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        await asyncio.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def all_acked(bus):
    """Whether every service has acked every event."""
    jetstream, stream = bus.link.jetstream, bus.events.name

    async def has_acked_all(consumer):
        # Not by num_pending, which the server raises a moment after it has stored an event.
        try:
            last = await jetstream.get_last_msg(stream, consumer.config.filter_subject)
        except NotFoundError:
            return True
        return consumer.delivered.stream_seq >= last.seq and not consumer.num_ack_pending

    durables = [c for c in await jetstream.consumers_info(stream) if c.config.durable_name]
    return bool(durables) and all([await has_acked_all(consumer) for consumer in durables])
