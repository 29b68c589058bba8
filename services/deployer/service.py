"""The deployer on the bus: it starts services, shares them, and has them sleep and wake."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from modelyard.bus.layout import open_table
from modelyard.errors import ModelyardError
from modelyard.services.deployer.capacity import Capacity
from modelyard.services.deployer.damage import minding_damage
from modelyard.services.deployer.metering import Meter, MeterReading
from modelyard.services.deployer.room import Room
from modelyard.services.deployer.sharing import Sharing
from modelyard.services.deployer.sleeping import Sleeper
from modelyard.services.deployer.starting import Deployer
from modelyard.serving.backends import open_serving
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.slots import Slots
from modelyard.worker import Chore, Service, stage_routes

_WAKES_AT_ONCE = 64  # a request is held for each, and most only wait for room


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with open_serving(settings, state.installation) as serving:
        slots = await Slots.open(state.link, settings)
        capacity = Capacity(slots, state, serving)
        sleeper = Sleeper(state, serving, slots, settings.sleep_after_seconds)
        room = Room(state, serving, capacity, sleeper, settings.deploy_timeout_seconds)
        sharing = Sharing(state, serving, sleeper, settings.share_services)
        limits = settings.deploy_timeout_seconds, settings.wake_timeout_seconds
        deployer = Deployer(serving, room, sharing, state, *limits, settings.max_context)
        readings = await open_table(state.link, "meter", MeterReading)
        meter = Meter(readings, state, serving, settings.repair_seconds)
        jobs = settings.deploy_jobs
        chores = capacity.review, sleeper.review, sharing.review, meter.tick, serving.tend
        yield Service(
            routes=stage_routes(
                "deployer",
                deploy=(minding_damage(deployer.deploy), jobs),
                restore=(minding_damage(deployer.restore), jobs),
                wake=(minding_damage(deployer.wake), _WAKES_AT_ONCE),
                deploy_profiler=(minding_damage(deployer.deploy_profiler), jobs),
            ),
            chores=[Chore(work, settings.repair_seconds) for work in chores],
        )
        with suppress(ModelyardError, TimeoutError):
            async with asyncio.timeout(2):
                await meter.settle()
