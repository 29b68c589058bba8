"""The checker on the bus: it decides whether a ready service is fit to be deployed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from modelyard.bus import Bus
from modelyard.chat_models import ChatModels, open_chat_models
from modelyard.schemas.events import ServiceReady, StageFailed, SubmissionDeployed
from modelyard.services.checker.stress import stress_check
from modelyard.settings import Settings
from modelyard.worker import Job, Service, StageRoute


@asynccontextmanager
async def open_service(settings: Settings, bus: Bus) -> AsyncIterator[Service]:
    async with open_chat_models(settings, bus) as models:
        handler = partial(check, models=models, settings=settings)
        yield Service([StageRoute(ServiceReady, "check", handler, settings.check_jobs)])


async def check(
    job: Job, models: ChatModels, settings: Settings
) -> SubmissionDeployed | StageFailed:
    """Send realistic conversations to the service, and judge its speed and its replies."""
    stress = await stress_check(
        await models.of(job.record),
        gate_seconds=settings.stress_gate_seconds,
        max_rounds=settings.stress_rounds,
        burst=settings.stress_burst,
        progress=job.progress,
    )
    if stress.passed:
        return SubmissionDeployed(
            endpoint=job.record.endpoint, stress=stress, evaluations=settings.evaluations
        )
    return StageFailed(stage="check", code=stress.code, message=stress.reason, stress=stress)
