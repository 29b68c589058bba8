"""The deployer on the bus: it starts a quantized model's service, and again if that is lost."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.backends import open_serving
from modelyard.bus import Bus
from modelyard.bus.slots import Slots
from modelyard.schemas.events import ModelQuantized, ServiceLost, StageRetry, SubmissionDeployed
from modelyard.services.deployer.capacity import Capacity
from modelyard.services.deployer.starting import Deployer
from modelyard.settings import Settings
from modelyard.worker import Chore, Service, StageRoute


@asynccontextmanager
async def open_service(settings: Settings, bus: Bus) -> AsyncIterator[Service]:
    async with open_serving(settings, bus.installation) as serving:
        capacity = Capacity(await Slots.open(bus.link, settings), bus, serving)
        deployer = Deployer(serving, capacity, bus.records, settings.deploy_timeout_seconds)
        jobs = settings.deploy_jobs
        yield Service(
            routes=[
                StageRoute(ModelQuantized, "deploy", deployer.deploy, jobs),
                StageRoute(ServiceLost, "restore", deployer.restore, jobs),
                StageRoute(SubmissionDeployed, "deploy_profiler", deployer.deploy_profiler, jobs),
                StageRoute(StageRetry, "deploy_profiler", deployer.deploy_profiler, jobs),
                StageRoute(ServiceLost, "deploy_profiler", deployer.deploy_profiler, jobs),
            ],
            chores=[Chore(capacity.review, settings.repair_seconds)],
        )
