"""Whether NATS keeps what it acknowledges: that it syncs, and that it has room."""

import uuid

from modelyard.bus import layout
from modelyard.bus.leases import Lease
from modelyard.bus.link import Link
from modelyard.settings import Settings
from modelyard.system.findings import Finding, finding
from modelyard.system.threads import off_loop

LOCAL_CONFIG = "nats.conf"
_RISK = "so a power cut can lose the last two minutes of what it has accepted"
CANNOT_SYNC = f"is too old to sync each write, {_RISK}. Use nats-server 2.10 or later."
_PROBE_BYTES = 8192  # more than a full disk has left in a file's last block


async def check_durability(link: Link, settings: Settings) -> list[Finding]:
    room = await finding("bus: room", check_room(link), "NATS has room to store.")
    if room.result == "ok" and (tight := await layout.nearly_full(link)):
        cure = "Raise it with `nats stream edit NAME --max-bytes SIZE`."
        room = Finding(room.check, "warning", f"Near its bound: {', '.join(tight)}. {cure}")
    trouble = await _why_it_may_not_sync(link, settings)
    fine = "NATS syncs each write before it acknowledges it."
    return [room, Finding("bus: sync", "warning" if trouble else "ok", trouble or fine)]


async def check_room(link: Link) -> None:
    """Raises FullError, or waits for room if the link does."""
    table, key = await layout.open_table(link, layout.LEASES, Lease), f"room.{uuid.uuid4().hex}"
    await table.create(key, Lease(holder=" " * _PROBE_BYTES))


async def _why_it_may_not_sync(link: Link, settings: Settings) -> str | None:
    nats = f"NATS at {link.address}"
    if link.server_version < (2, 10):
        return f"{nats} {CANNOT_SYNC}"
    if settings.nats_url is None:
        config = await off_loop((settings.home / LOCAL_CONFIG).read_text)
        off = f"{nats} was started with nats_sync off, or by an earlier release, {_RISK}."
        return None if '"sync_interval"' in config else off
    if (url := settings.nats_monitor_url) is None:
        return (
            f"{nats} does not tell its clients whether it syncs each write. See that it has "
            "`sync_interval: always`, and set nats_monitor_url to have that checked."
        )
    import aiohttp  # which is slow to import

    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session,
            session.get(f"{url.rstrip('/')}/varz", raise_for_status=True) as response,
        ):
            syncs = (await response.json())["jetstream"]["config"].get("sync_always")
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        cause = type(error).__name__
        return f"nats_monitor_url does not answer as NATS with JetStream does ({cause}). Check it."
    cure = "Put `sync_interval: always` into the `jetstream` block of its configuration."
    return None if syncs else f"{nats} does not sync each write, {_RISK}. {cure}"
