"""The deployer on the bus: it starts a quantized model's service, and again if that is lost."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.services.deployer.capacity import Capacity
from modelyard.services.deployer.starting import Deployer
from modelyard.serving.backends import open_serving
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.slots import Slots
from modelyard.worker import Chore, Service, stage_routes


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with open_serving(settings, state.installation) as serving:
        capacity = Capacity(await Slots.open(state.link, settings), state, serving)
        deployer = Deployer(serving, capacity, state, settings.deploy_timeout_seconds)
        jobs = settings.deploy_jobs
        yield Service(
            routes=stage_routes(
                "deployer",
                deploy=(deployer.deploy, jobs),
                restore=(deployer.restore, jobs),
                wake=(deployer.deploy, jobs),
                deploy_profiler=(deployer.deploy_profiler, jobs),
            ),
            chores=[Chore(capacity.review, settings.repair_seconds)],
        )
