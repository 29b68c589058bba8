"""Who uses which inference service, where it answers, and when it was last used.

When a shared service's last user leaves, its generation is raised in the same write. A newcomer
thus gets a new service, which no deletion under way can touch.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from modelyard.bus.leases import Leases
from modelyard.bus.tables import Table
from modelyard.errors import BusyError
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceFacts, ServiceId
from modelyard.schemas.sharing import Shape
from modelyard.schemas.stages import now
from modelyard.schemas.wanted import wanted_services
from modelyard.state.records import Records

T = TypeVar("T")

MARK_SECONDS = 1.0
"""While requests go to a service, it is marked as used about so often."""
QUIET_SECONDS = 3.0
"""So a service whose mark has stood this long has no request open."""


class Server(BaseModel, frozen=True):
    address: str
    facts: ServiceFacts | None
    gpu_counts: dict[str, int] | None


class ServiceUsage(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    id: ServiceId
    users: dict[str, int] = {}
    """Each with the number of its latest join, so that a stale look cannot drop it."""
    joins: int = 0
    server: Server | None = None
    """As it was last ready. None until then, and if its users' endpoints lead straight to it."""
    asleep: bool = False
    """From before it gives up its memory until it is ready again."""
    sleeps: int = 0
    used: datetime | None = None
    short: bool = False
    """Its engine has refused a longer context than its users need, so it is not asked again."""

    @property
    def address(self) -> str | None:
        return self.server.address if self.server and not self.asleep else None


class _GoneError(Exception):
    """The entry is missing, or is another generation's."""


@dataclass(frozen=True)
class ServiceUsers:
    """A user joins before it starts a service, so the users include every record that wants it."""

    table: Table[ServiceUsage]
    records: Records
    leases: Leases

    async def get(self, service: ServiceId) -> ServiceUsage | None:
        is_ours = service.shape or is_submission_id(service.key)
        usage = await self.table.get(service.place) if is_ours else None
        return usage if usage and usage.id == service else None

    async def of_the_weights(self, shape: Shape) -> list[ServiceUsage]:
        """The shared services that load the same artifact."""
        entries = self.table.entries(shape.keys_of_its_weights)
        return list({key: usage async for key, usage in entries}.values())

    async def of(self, service: ServiceId) -> list[Record]:
        """The users' records. A service that release 0.1.0 started has only the one of its key."""
        usage = await self.get(service)
        found = await self.records.each(usage.users) if usage else {}
        users = found.values() if usage else [await self.records.get(service.key)]
        return [record for record in users if record]

    async def wanting(self, service: ServiceId) -> list[Record]:
        """The users whose records want it now."""
        return [user for user in await self.of(service) if service in wanted_services([user])]

    async def join(self, service: ServiceId, user: str) -> ServiceId:
        """Returns the service as it is now, which may be a later one."""

        def joined(usage: ServiceUsage | None) -> ServiceUsage:
            if usage is None or service.is_later_than(usage.id):
                usage = ServiceUsage(id=service)
            if usage.id != service and not service.shape:
                return usage
            number = usage.joins + 1
            users = usage.users | {user: number}
            return usage.model_copy(update={"users": users, "joins": number, "used": now()})

        return (await self.table.change(service.place, joined)).id

    async def enter(
        self, key: str, user: str, commit: Callable[[ServiceId], Awaitable[object]]
    ) -> None:
        """Join a shared service, and `commit` that to the user's record.

        Until the record says so, the user may be dropped as one that has left. So it joins twice.
        """
        service, committed = await self.join(ServiceId(key, 1), user), None
        while service != committed:
            await commit(committed := service)
            service = await self.join(service, user)

    async def drop_departed(self, key: str) -> ServiceUsage | None:
        """Of a shared service. Every generation before that of the result is nobody's for good."""
        if (seen := await self.table.get(key)) is None:
            return None
        gone = {
            (user, number)
            for user, number in seen.users.items()
            if not _still_uses(await self.records.get(user), seen)
        }

        def left(usage: ServiceUsage) -> ServiceUsage:
            users = dict(each for each in usage.users.items() if each not in gone)
            if users or not usage.users:
                return usage.model_copy(update={"users": users})
            return ServiceUsage(id=replace(usage.id, generation=usage.id.generation + 1))

        return await self._change(seen.id, left) or await self.table.get(key)

    async def note_ready(self, service: ServiceId, server: Server) -> None:
        ready = {"server": server, "asleep": False, "used": now()}
        await self._change(service, lambda usage: usage.model_copy(update=ready))

    async def mark_used(self, service: ServiceId) -> ServiceUsage | None:
        """If the result is awake, it stays so for `QUIET_SECONDS`."""
        return await self._change(service, lambda usage: usage.model_copy(update={"used": now()}))

    async def mark_asleep(self, seen: ServiceUsage) -> bool:
        """Unless it has been used since it was `seen`."""

        def asleep(usage: ServiceUsage) -> ServiceUsage:
            if usage.asleep or usage.used != seen.used:
                return usage
            return usage.model_copy(update={"asleep": True, "sleeps": usage.sleeps + 1})

        return (usage := await self._change(seen.id, asleep)) is not None and usage.asleep

    async def mark_down(self, service: ServiceId) -> None:
        """It has died, and its next address is not known. So it counts as asleep until ready."""
        await self._change(service, lambda usage: usage.model_copy(update={"asleep": True}))

    async def mark_short(self, service: ServiceId) -> None:
        await self._change(service, lambda usage: usage.model_copy(update={"short": True}))

    async def forget(self, service: ServiceId) -> None:
        """Once it is seen to be gone. A shared one's entry stays, for its generation."""
        if is_submission_id(service.key):
            await self.table.delete(
                service.place, lambda usage: not usage.id.is_later_than(service)
            )

    async def in_turn(self, service: ServiceId, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Whoever starts a service, puts it to sleep or deletes it waits for the others."""
        lease = f"service.{service.place}"
        while True:
            try:
                return await self.leases.holding(lease, work, busy=lease)
            except BusyError as error:
                if error.message != lease:
                    raise
            await asyncio.sleep(0.05)

    async def _change(
        self, service: ServiceId, edit: Callable[[ServiceUsage], ServiceUsage]
    ) -> ServiceUsage | None:
        def edited(usage: ServiceUsage | None) -> ServiceUsage:
            if usage is None or usage.id != service:
                raise _GoneError
            return edit(usage)

        with contextlib.suppress(_GoneError):
            return await self.table.change(service.place, edited)
        return None


def _still_uses(record: Record | None, usage: ServiceUsage) -> bool:
    """One that has moved on may have requests open here, until this is idle and put to sleep."""
    if record is None or not record.wants_service:
        return False
    moved_on = usage.id.key in record.ledger.shared_keys and usage.address is not None
    return moved_on or ServiceId.of(record) == usage.id
