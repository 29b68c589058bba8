"""The deployer on the bus: it starts a quantized model's service, and again if that is lost."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from modelyard.backends import open_serving
from modelyard.bus import Bus
from modelyard.errors import PermanentError
from modelyard.schemas.events import (
    ModelQuantized,
    ProfilerReady,
    ServiceLost,
    ServiceReady,
    StageRetry,
    SubmissionDeployed,
)
from modelyard.serving import Ready, ServiceSpec, Serving
from modelyard.settings import Settings
from modelyard.worker import Job, Service, StageRoute


@asynccontextmanager
async def open_service(settings: Settings, bus: Bus) -> AsyncIterator[Service]:
    async with open_serving(settings, bus.installation) as serving:
        deployer = Deployer(serving, settings.deploy_timeout_seconds)
        slots = settings.deploy_jobs
        yield Service(
            [
                StageRoute(ModelQuantized, "deploy", deployer.deploy, slots),
                StageRoute(ServiceLost, "restore", deployer.deploy, slots),
                StageRoute(SubmissionDeployed, "deploy_profiler", deployer.deploy_profiler, slots),
                StageRoute(StageRetry, "deploy_profiler", deployer.deploy_profiler, slots),
                StageRoute(ServiceLost, "deploy_profiler", deployer.deploy_profiler, slots),
            ]
        )


@dataclass(frozen=True)
class Deployer:
    serving: Serving
    timeout_seconds: float

    async def deploy(self, job: Job) -> ServiceReady:
        """Start the submission's inference service and wait until it answers."""
        ready = await self._start(ServiceSpec.of(job.record))
        return ServiceReady(endpoint=ready.endpoint, gpu_counts=ready.gpu_counts)

    async def deploy_profiler(self, job: Job) -> ProfilerReady:
        """Start a replica for the profile, so that live traffic neither suffers nor skews it."""
        ready = await self._start(ServiceSpec.of(job.record, profiler=True))
        return ProfilerReady(endpoint=ready.endpoint)

    async def _start(self, spec: ServiceSpec) -> Ready:
        await self.serving.apply(spec)
        try:
            async with asyncio.timeout(self.timeout_seconds):
                return await self.serving.wait_ready(spec)
        except TimeoutError as error:
            raise PermanentError(
                "deploy_timeout",
                f"The inference service was not ready after {self.timeout_seconds:g} s. "
                "If the model needs longer to load, raise deploy_timeout_seconds.",
            ) from error
