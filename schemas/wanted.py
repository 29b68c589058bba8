"""Which inference services should exist. Deployer, manager and deleter all go by this."""

from collections import defaultdict
from collections.abc import Iterable

from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId

Wanted = dict[ServiceId, dict[str, str | None]]
"""Services with their users, and for each user the address that it counts on, if it has one."""


def wanted_services(records: Iterable[Record]) -> Wanted:
    wanted: Wanted = defaultdict(dict)
    for record in records:
        if record.wants_service:
            wanted[ServiceId.of(record)][record.submission_id] = record.server_address
        if record.wants_profiler and not record.profiles_live:
            replica = ServiceId.of(record, profiler=True)
            wanted[replica][record.submission_id] = record.profiler_endpoint
    return dict(wanted)
