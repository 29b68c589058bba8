"""What modelyard keeps in JetStream: records, events, logs, artifacts, services, votes and keys."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, Field

from modelyard.bus import layout
from modelyard.bus.layout import open_table
from modelyard.bus.leases import Lease, Leases
from modelyard.bus.link import Link
from modelyard.bus.secrets import Secrets
from modelyard.bus.streams import Stream
from modelyard.schemas.events import EVENTS
from modelyard.schemas.record import Record
from modelyard.settings import Settings
from modelyard.state.activity import Activity, LastRequest
from modelyard.state.artifacts import ArtifactUsage, ArtifactUsers
from modelyard.state.checkpoint import Checkpoint
from modelyard.state.endpoints import find_bus
from modelyard.state.intake import Intake, Receipt, VersionHint
from modelyard.state.journal import Journal
from modelyard.state.records import Records
from modelyard.state.requests import TOKEN_SECONDS, Requests, SourceToken
from modelyard.state.reuse import First, Reuse
from modelyard.state.router import Router, RouterUrl
from modelyard.state.services import ServiceUsage, ServiceUsers
from modelyard.state.uploads import Shelf, Uploads


async def create_layout(link: Link, settings: Settings) -> None:
    await layout.create_streams(link, settings, [kind.subject for kind in EVENTS])
    await (await _open_records(link))[0].drop_lost_checkpoint()


async def _open_records(link: Link) -> tuple[Records, Stream, Journal]:
    events, journal = Stream(link, layout.EVENT_STREAM), Journal(Stream(link, layout.LOG_STREAM))
    table = await open_table(link, "records", Record, edited=("ledger", "stages"))
    checkpoints = await open_table(link, "checkpoints", Checkpoint)
    return Records(table, events, journal, checkpoints), events, journal


class Installation(BaseModel, frozen=True):
    """Marks all that is created from this bus. A new, empty bus is a new installation."""

    format_version: Literal[1] = 1
    id: str = Field(default_factory=lambda: f"i{secrets.token_hex(6)}")


@dataclass(frozen=True)
class State:
    link: Link
    installation: str
    events: Stream
    records: Records
    journal: Journal
    intake: Intake
    requests: Requests
    source_tokens: Secrets[SourceToken]
    leases: Leases
    artifacts: ArtifactUsers
    services: ServiceUsers
    router: Router
    uploads: Uploads
    activity: Activity

    @classmethod
    async def open(cls, link: Link, settings: Settings) -> Self:
        await layout.require_layout(link)
        records, events, journal = await _open_records(link)
        installations = await open_table(link, "installation", Installation)
        receipts = await open_table(link, "receipts", Receipt)
        firsts = await open_table(link, "receipts", First)
        versions = await open_table(link, "versions", VersionHint)
        uploads = Uploads(await open_table(link, "uploads", Shelf, edited=("uploads",)))
        intake = Intake(
            records, journal, receipts, versions, uploads, Reuse(events, firsts), settings
        )
        held = await open_table(link, layout.LEASES, Lease, ttl=settings.lease_seconds)
        leases = Leases(held, settings.lease_seconds)
        services = await open_table(link, "services", ServiceUsage)
        tokens = Secrets(link, "tokens", SourceToken, TOKEN_SECONDS)
        await tokens.ensure()
        return cls(
            link=link,
            installation=(await installations.create("current", Installation())).id,
            events=events,
            records=records,
            journal=journal,
            intake=intake,
            requests=Requests(events, intake, tokens),
            source_tokens=tokens,
            leases=leases,
            artifacts=ArtifactUsers(await open_table(link, "artifacts", ArtifactUsage)),
            services=ServiceUsers(services, records, leases),
            router=Router(await open_table(link, "router", RouterUrl), settings.endpoint_url),
            uploads=uploads,
            activity=Activity(await open_table(link, "activity", LastRequest)),
        )


@contextlib.asynccontextmanager
async def open_link(settings: Settings, who: str, patience: float = 30) -> AsyncIterator[Link]:
    """For a command or a client, which unlike a service gives up after `patience` seconds."""
    url = find_bus(settings)
    link = await Link.connect(settings, url, name=f"modelyard-{who}", patience=patience)
    try:
        yield link
    finally:
        await link.close()


@contextlib.asynccontextmanager
async def open_state(
    settings: Settings, who: str = "command", patience: float = 30
) -> AsyncIterator[State]:
    async with open_link(settings, who, patience) as link:
        yield await State.open(link, settings)
