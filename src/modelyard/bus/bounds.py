"""Shares out storage among the streams, where each must have a bound in bytes.

A bound is never changed once it is set: an update is no compare-and-swap, and a late one could
lower it, at which NATS discards the oldest messages.
"""

from nats.js import api

from modelyard.bus.link import Link

_EVENTS_SHARE = 20
_SHARES = {
    "events": _EVENTS_SHARE,
    "records": 15,
    "findings": 10,
    "logs": 8,
    "votes": 6,
    "receipts": 3,
    "comparisons": 3,
    "preferences": 3,
    "feedback": 2,
    "battles": 2,
    "calibration": 2,
}
"""Percent. Each other bucket has one."""
_WITHOUT_A_LIMIT = 2**30


async def bound_of(link: Link, config: api.StreamConfig, whole: int | None = None) -> int:
    """The stream's share of `whole` bytes, else of half the account's. -1 if it needs none."""
    account = await link.patiently(link.jetstream.account_info)
    replicas = config.num_replicas or 1
    tier = (account.tiers or {}).get(f"R{replicas}")
    limits = (tier or account).limits
    if not whole:
        if not limits.max_bytes_required:
            return -1
        halves = 2 if tier else 2 * replicas  # outside a tier, every copy counts
        whole = limits.max_storage // halves if limits.max_storage > 0 else _WITHOUT_A_LIMIT
    share = whole * _SHARES.get((config.name or "").partition("modelyard_")[2], 1) // 100
    return share if (most := limits.storage_max_stream_bytes) <= 0 else min(share, most)


def whole_of(events: api.StreamConfig) -> int:
    """What was shared out when the events' stream was made, or 0."""
    return max(0, events.max_bytes or 0) * 100 // _EVENTS_SHARE


def within(config: api.StreamConfig, bound: int) -> api.StreamConfig:
    """At its bound a stream refuses a write, unless it drops its oldest by their number anyway."""
    if bound < 0 or (config.max_msgs or 0) > 0:
        return config.evolve(max_bytes=bound)
    return config.evolve(max_bytes=bound, discard=api.DiscardPolicy.NEW)
