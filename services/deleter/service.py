"""The deleter on the bus. No other service deletes anything."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.backends import open_serving, open_store
from modelyard.bus import Bus
from modelyard.bus.adoptions import Adoptions
from modelyard.schemas.events import (
    ModelProfiled,
    StageFailed,
    SubmissionAudit,
    SubmissionDeactivated,
    SubmissionTeardown,
)
from modelyard.services.deleter.leftovers import Leftovers
from modelyard.services.deleter.removal import Remover
from modelyard.services.deleter.sweep import Sweep
from modelyard.settings import Settings
from modelyard.worker import Chore, Reaction, Service, StageRoute

_SLOTS = 64  # a removal mostly waits


@asynccontextmanager
async def open_service(settings: Settings, bus: Bus) -> AsyncIterator[Service]:
    async with (
        open_serving(settings, bus.installation) as serving,
        open_store(settings, bus.installation) as store,
    ):
        remover = Remover(serving, store, bus.artifacts)
        sweep = Sweep(bus, remover, settings.orphan_grace_seconds)
        leftovers = Leftovers(await Adoptions.open(bus.link), settings)
        yield Service(
            routes=[
                StageRoute(SubmissionTeardown, "teardown", remover.tear_down, _SLOTS),
                StageRoute(SubmissionDeactivated, "release", remover.release, _SLOTS),
                StageRoute(StageFailed, "release", remover.release, _SLOTS),
                StageRoute(ModelProfiled, "remove_profiler", remover.remove_profiler, _SLOTS),
                StageRoute(StageFailed, "remove_profiler", remover.remove_profiler, _SLOTS),
                Reaction(SubmissionAudit, lambda _: sweep.run()),
            ],
            chores=[
                Chore(sweep.run, settings.sweep_seconds),
                Chore(leftovers.remove_adopted, settings.repair_seconds),
            ],
        )
