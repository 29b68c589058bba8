"""The manager on the bus. It is never between two stages: they go on while it is down."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.backends import open_serving
from modelyard.bus import Bus
from modelyard.schemas.events import (
    StageRetry,
    SubmissionCreated,
    SubmissionDeactivate,
    SubmissionPin,
    SubmissionRedeploy,
)
from modelyard.services.manager.repair import Repair
from modelyard.settings import Settings
from modelyard.worker import Chore, Reaction, Service


@asynccontextmanager
async def open_service(settings: Settings, bus: Bus) -> AsyncIterator[Service]:
    async with open_serving(settings, bus.installation) as serving:
        repair = Repair(bus.records, serving, settings.teardown_grace_seconds)
        async for record in bus.records.scan():  # so that the first round of chores has them all
            repair.note(record)
        yield Service(
            # The worker loop applies each request, so it shows even while the quantizer is busy.
            routes=[
                Reaction(SubmissionCreated),
                Reaction(SubmissionRedeploy),
                Reaction(SubmissionDeactivate),
                Reaction(SubmissionPin),
                Reaction(StageRetry),
            ],
            chores=[
                Chore(repair.send_unsent_events, settings.repair_seconds),
                Chore(repair.restore_lost_services, settings.repair_seconds),
                Chore(repair.tear_down_the_idle, settings.repair_seconds),
            ],
            daemons=[repair.follow],
        )
