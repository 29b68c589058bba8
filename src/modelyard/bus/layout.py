"""The streams and buckets that modelyard keeps in JetStream, and how long each keeps things."""

import contextlib
import json
from collections.abc import Collection
from functools import partial
from typing import TypeVar

from nats.js import api
from nats.js.errors import APIError, NotFoundError
from nats.js.kv import KeyValue
from pydantic import BaseModel

from modelyard.bus.link import Link
from modelyard.bus.tables import Table
from modelyard.errors import BlockedError, TemporaryError
from modelyard.settings import Settings

M = TypeVar("M", bound=BaseModel)

EVENT_STREAM = "modelyard_events"
LOG_STREAM = "modelyard_logs"
LOG_SUBJECT = "modelyard.logs"
LEASES = "leases"

_TOO_FEW_SERVERS = (10005, 10023, 10074)


async def create_streams(link: Link, settings: Settings, subjects: list[str]) -> None:
    """Create the streams, if they are missing. Any number of services may do this at once."""
    try:
        await _create_streams(link, settings, subjects)
        await link.patiently(partial(_replicate, link, settings.nats_replicas))
    except APIError as error:
        if error.err_code not in _TOO_FEW_SERVERS:
            raise
        raise BlockedError(
            "too_few_servers",
            f"NATS at {link.address} cannot keep {settings.nats_replicas} copies of a stream "
            f"({error.description}). Add servers to its cluster, or lower nats_replicas.",
        ) from error


async def _create_streams(link: Link, settings: Settings, subjects: list[str]) -> None:
    events = api.StreamConfig(
        name=EVENT_STREAM,
        subjects=subjects,
        duplicate_window=3600,
        num_replicas=settings.nats_replicas,
    )
    logs = api.StreamConfig(
        name=LOG_STREAM,
        subjects=[f"{LOG_SUBJECT}.*"],
        max_msgs_per_subject=2000,
        max_msgs=2_000_000,
        num_replicas=settings.nats_replicas,
    )
    for config in (events, logs):
        await link.patiently(partial(_ensure_stream, link, config))
    # The services set how long a lease lasts. A client that opens the bucket leaves that alone.
    leases = await link.patiently(partial(_bucket, link, LEASES, ttl=settings.lease_seconds))
    config = (await link.patiently(leases.status)).stream_info.config
    if config.max_age != settings.lease_seconds:
        config = config.evolve(max_age=settings.lease_seconds, duplicate_window=1)
        await link.patiently(partial(link.jetstream.update_stream, config))


async def open_table(
    link: Link,
    name: str,
    model: type[M],
    *,
    ttl: float | None = None,
    in_memory: bool = False,
    edited: Collection[str] = (),
) -> Table[M]:
    """The bucket `modelyard_NAME`, made if it is missing. `ttl` drops entries left that long."""
    bucket = await link.patiently(partial(_bucket, link, name, ttl=ttl, in_memory=in_memory))
    return Table(link, f"modelyard_{name}", bucket, model, edited)


async def require_layout(link: Link) -> None:
    try:
        await link.patiently(partial(link.jetstream.stream_info, EVENT_STREAM))
    except NotFoundError as error:
        raise TemporaryError(
            "bus_empty", "No modelyard service has ever run on this NATS. Start them first."
        ) from error


async def our_streams(link: Link) -> dict[str, api.StreamConfig]:
    """By name, with those that are buckets."""
    ours = {}
    for name in sorted(set(await _stream_names(link))):
        if name.startswith(("modelyard_", "KV_modelyard_")):
            with contextlib.suppress(NotFoundError):  # it is being made or deleted
                ours[name] = (await link.jetstream.stream_info(name)).config
    return ours


async def _stream_names(link: Link) -> list[str]:
    """Unlike `streams_info`, this has the streams that are without a leader too."""
    names: list[str] = []
    while True:
        body = json.dumps({"offset": len(names)}).encode()
        reply = await link.nats.request(f"{api.DEFAULT_PREFIX}.STREAM.NAMES", body, timeout=3)
        page = json.loads(reply.data)
        if "error" in page:
            APIError.from_error(page["error"])  # which raises
        if not page["streams"]:
            return names
        names += page["streams"]


async def _ensure_stream(link: Link, wanted: api.StreamConfig) -> None:
    try:
        config = (await link.jetstream.stream_info(wanted.name or "")).config
    except NotFoundError:
        await link.jetstream.add_stream(wanted)
        return
    # Subjects are only ever added, so an older service cannot undo a newer one's.
    missing = [
        subject for subject in wanted.subjects or [] if subject not in (config.subjects or [])
    ]
    if missing:
        await link.jetstream.update_stream(config, subjects=[*(config.subjects or []), *missing])


async def _replicate(link: Link, replicas: int) -> None:
    """Copies are only ever added, so a process with default settings cannot take any away."""
    if replicas == 1:
        return
    for config in (await our_streams(link)).values():
        if (config.num_replicas or 1) < replicas:
            await link.jetstream.update_stream(config, num_replicas=replicas)


async def _bucket(link: Link, name: str, *, ttl: float | None, in_memory: bool = False) -> KeyValue:
    try:
        return await link.jetstream.key_value(f"modelyard_{name}")
    except NotFoundError:
        events = await link.jetstream.stream_info(EVENT_STREAM)  # a client's settings don't count
        return await link.jetstream.create_key_value(
            replicas=events.config.num_replicas or 1,
            bucket=f"modelyard_{name}",
            ttl=ttl,
            storage=api.StorageType.MEMORY if in_memory else api.StorageType.FILE,
            direct=False,  # or a replica that lags behind could answer a read
        )
