"""The bus: events, records and all other shared state, in NATS JetStream."""

import secrets
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, Field

from modelyard.bus import layout
from modelyard.bus.activity import Activity, LastRequest
from modelyard.bus.artifacts import ArtifactUsers, Usage
from modelyard.bus.intake import Intake, Receipt, VersionHint
from modelyard.bus.journal import Journal
from modelyard.bus.layout import open_table
from modelyard.bus.leases import Lease, Leases
from modelyard.bus.link import Link
from modelyard.bus.records import Records
from modelyard.bus.requests import TOKEN_SECONDS, Requests, SourceToken
from modelyard.bus.streams import Stream
from modelyard.bus.tables import Table
from modelyard.schemas.record import Record
from modelyard.settings import Settings


class Installation(BaseModel, frozen=True):
    """Marks all that is created from this bus. A new, empty bus is a new installation."""

    format_version: Literal[1] = 1
    id: str = Field(default_factory=lambda: f"i{secrets.token_hex(6)}")


@dataclass(frozen=True)
class Bus:
    link: Link
    installation: str
    events: Stream
    records: Records
    journal: Journal
    intake: Intake
    requests: Requests
    source_tokens: Table[SourceToken]
    leases: Leases
    artifacts: ArtifactUsers
    activity: Activity

    @classmethod
    async def open(cls, link: Link, settings: Settings) -> Self:
        await layout.require_layout(link)
        events = Stream(link, layout.EVENT_STREAM)
        journal = Journal(Stream(link, layout.LOG_STREAM))
        records = Records(await open_table(link, "records", Record), events, journal)
        installations = await open_table(link, "installation", Installation)
        receipts = await open_table(link, "receipts", Receipt)
        versions = await open_table(link, "versions", VersionHint)
        intake = Intake(records, journal, receipts, versions, light=settings.light)
        leases = await open_table(link, layout.LEASES, Lease, ttl=settings.lease_seconds)
        tokens = await open_table(link, "tokens", SourceToken, ttl=TOKEN_SECONDS, in_memory=True)
        return cls(
            link=link,
            installation=(await installations.create("current", Installation())).id,
            events=events,
            records=records,
            journal=journal,
            intake=intake,
            requests=Requests(events, intake, tokens),
            source_tokens=tokens,
            leases=Leases(leases, settings.lease_seconds),
            artifacts=ArtifactUsers(await open_table(link, "artifacts", Usage)),
            activity=Activity(await open_table(link, "activity", LastRequest)),
        )
