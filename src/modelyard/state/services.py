"""Who uses which inference service, so that one is removed with its last user."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.schemas.wanted import wanted_services
from modelyard.state.records import Records


class ServiceUsage(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    id: ServiceId
    users: tuple[str, ...] = ()


@dataclass(frozen=True)
class ServiceUsers:
    """A user joins before it starts a service, so the users include every record that wants it."""

    table: Table[ServiceUsage]
    records: Records

    async def join(self, service: ServiceId, submission_id: str) -> None:
        def joined(usage: ServiceUsage | None) -> ServiceUsage:
            if usage is not None and usage.id.is_later_than(service):
                return usage
            users = usage.users if usage and usage.id == service else ()
            return ServiceUsage(id=service, users=tuple(dict.fromkeys((*users, submission_id))))

        await self.table.change(service.place, joined)

    async def of(self, service: ServiceId) -> list[Record]:
        """The users' records. A service that release 0.1.0 started has only the one of its key."""
        usage = await self.table.get(service.place) if is_submission_id(service.key) else None
        users = usage.users if usage and usage.id == service else (service.key,)
        return [record for user in users if (record := await self.records.get(user))]

    async def wanting(self, service: ServiceId) -> list[str]:
        """The users whose records want it now."""
        return list(wanted_services(await self.of(service)).get(service, ()))

    async def forget(self, service: ServiceId) -> None:
        """Once it is seen to be gone."""
        if is_submission_id(service.key):
            await self.table.delete(
                service.place, lambda usage: not usage.id.is_later_than(service)
            )
