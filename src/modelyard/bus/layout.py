"""The streams and buckets that modelyard keeps in JetStream, and how long each keeps things."""

import contextlib
import json
from collections.abc import Collection
from functools import partial
from typing import Any, TypeVar

from nats.js import api
from nats.js.errors import APIError, NotFoundError
from pydantic import BaseModel

from modelyard.bus.bounds import bound_of, whole_of, within
from modelyard.bus.link import FullError, Link, is_out_of_room
from modelyard.bus.streams import Stream
from modelyard.bus.tables import Table
from modelyard.errors import BlockedError, TemporaryError
from modelyard.settings import Settings

M = TypeVar("M", bound=BaseModel)

EVENT_STREAM = "modelyard_events"
LOG_STREAM = "modelyard_logs"
LOG_SUBJECT = "modelyard.logs"
LEASES = "leases"

_TOO_FEW_SERVERS = (10005, 10023, 10074)
_NAME_IN_USE = 10058
_NO_ROOM_TO_RESERVE = (10005, 10047)
_OVER_A_LIMIT = (10027, 10122)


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
        await link.patiently(partial(_ensure_stream, link, config, settings.nats_storage_bytes))
    # The services set how long a lease lasts. A client that opens the bucket leaves that alone.
    config = await ensure_bucket(link, LEASES, ttl=settings.lease_seconds)
    if config.max_age != settings.lease_seconds:
        config = config.evolve(max_age=settings.lease_seconds, duplicate_window=1)
        await link.patiently(partial(link.jetstream.update_stream, config))


async def open_table(
    link: Link, name: str, model: type[M], *, ttl: float | None = None, edited: Collection[str] = ()
) -> Table[M]:
    """The bucket `modelyard_NAME`, made if it is missing. `ttl` drops entries left that long."""
    await ensure_bucket(link, name, ttl=ttl)
    return Table(link, f"modelyard_{name}", model, edited)


async def ensure_bucket(
    link: Link, name: str, *, ttl: float | None, erasable: bool = False
) -> api.StreamConfig:
    wanted = api.StreamConfig(
        name=f"KV_modelyard_{name}",
        subjects=[f"$KV.modelyard_{name}.>"],
        max_msgs_per_subject=1,
        max_age=ttl,
        duplicate_window=min(ttl or 120, 120),
        discard=api.DiscardPolicy.NEW,
        allow_rollup_hdrs=True,
        allow_direct=False,  # or a replica that lags behind could answer another client's read
        deny_delete=not erasable,
    )

    async def ensure() -> api.StreamConfig:
        with contextlib.suppress(NotFoundError):
            return (await link.jetstream.stream_info(wanted.name or "")).config
        events = await Stream(link, EVENT_STREAM).config()  # a client's settings don't count
        return await _add(link, wanted.evolve(num_replicas=events.num_replicas), whole_of(events))

    return await link.patiently(ensure)


async def as_restored(link: Link, described: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """A stream of another NATS, with the copies and the bound that it would have on this one."""
    here = {"num_replicas": settings.nats_replicas, "placement": None}
    config = api.StreamConfig.from_response(described["config"] | here)
    config = await _fitted(link, config, described["state"]["bytes"], settings.nats_storage_bytes)
    bound = {"max_bytes": config.max_bytes, "discard": config.discard}
    return described | {"config": described["config"] | here | bound}


async def _fitted(
    link: Link, config: api.StreamConfig, stored: int, whole: int | None
) -> api.StreamConfig:
    """With the bound that this NATS calls for, if any, and room for twice the `stored` bytes."""
    bound = await bound_of(link, config, whole)
    return within(config, bound if bound < 0 else max(bound, 2 * stored))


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


async def nearly_full(link: Link) -> list[str]:
    """The streams that will soon refuse writes, as they are within a fifth of their bounds."""
    return [
        name
        for name, config in (await our_streams(link)).items()
        if config.discard == api.DiscardPolicy.NEW
        and 0
        < 0.8 * (config.max_bytes or 0)
        < (await Stream(link, name).describe())["state"]["bytes"]
    ]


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


async def _ensure_stream(link: Link, wanted: api.StreamConfig, whole: int | None) -> None:
    try:
        config = (await link.jetstream.stream_info(wanted.name or "")).config
    except NotFoundError:
        config = await _add(link, wanted, whole)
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


async def _add(link: Link, config: api.StreamConfig, whole: int | None) -> api.StreamConfig:
    config = await _fitted(link, config, 0, whole)
    try:
        return (await link.jetstream.add_stream(config)).config
    except APIError as error:
        said = f"{config.name} ({error.description})"
        if error.err_code == _NAME_IN_USE:  # another release's process has just made it
            return await Stream(link, config.name or "").config()
        unfit = config.max_bytes != -1 and error.err_code in _NO_ROOM_TO_RESERVE
        if error.err_code in _OVER_A_LIMIT or (unfit and "storage" in said):
            raise BlockedError(
                "bus_limit",
                f"NATS at {link.address} refuses to make {said}. Raise its account's limits, "
                "or lower nats_storage_bytes.",
            ) from error
        if is_out_of_room(error) and error.err_code not in _TOO_FEW_SERVERS:
            raise FullError(link.address, f"the new stream {said}") from error
        raise
