"""The deleter on the bus. No other service deletes anything."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.schemas.events import SubmissionAudit
from modelyard.services.deleter.leftovers import AdoptedLeftovers
from modelyard.services.deleter.removal import Remover, each_for_itself
from modelyard.services.deleter.sweep import OrphanSweep
from modelyard.services.deleter.uploads import UploadRemover
from modelyard.serving.backends import open_serving
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.adoptions import Adoptions
from modelyard.stores.opening import open_store
from modelyard.worker import Chore, Reaction, Service, stage_routes

_SLOTS = 64  # a removal mostly waits


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with (
        open_serving(settings, state.installation) as serving,
        open_store(settings, state.installation) as store,
    ):
        remover = Remover(serving, store, state.artifacts, state.services)
        sweep = OrphanSweep(state, remover, settings.orphan_grace_seconds)
        uploads = UploadRemover(state, remover)
        leftovers = AdoptedLeftovers(await Adoptions.open(state.link), settings)
        yield Service(
            routes=[
                *stage_routes(
                    "deleter",
                    teardown=(uploads.tear_down, _SLOTS),
                    release=(remover.release, _SLOTS),
                    remove_profiler=(remover.remove_profiler, _SLOTS),
                ),
                Reaction(
                    SubmissionAudit, lambda _: each_for_itself([sweep.run(), uploads.sweep()])
                ),
            ],
            chores=[
                Chore(sweep.run, settings.sweep_seconds),
                Chore(uploads.sweep, settings.sweep_seconds),
                Chore(leftovers.remove_adopted, settings.repair_seconds),
            ],
        )
