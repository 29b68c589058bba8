"""Starts one inference service: a slot, then the service, then the wait within its deadline."""

import asyncio
from dataclasses import dataclass

from modelyard.bus.records import Records
from modelyard.errors import PermanentError
from modelyard.schemas.events import ProfilerReady, ServiceReady, SubmissionAudit
from modelyard.services.deployer.capacity import Capacity
from modelyard.serving import Holdup, NameInUseError, Ready, ServiceId, ServiceSpec, Serving
from modelyard.worker import Job

_LAST_LOOK_SECONDS = 5.0


@dataclass(frozen=True)
class Deployer:
    serving: Serving
    capacity: Capacity
    records: Records
    timeout_seconds: float

    async def deploy(self, job: Job) -> ServiceReady:
        """Start the submission's inference service and wait until it answers."""
        ready = await self._start(job, ServiceSpec.of(job.record))
        return ServiceReady(endpoint=ready.endpoint, gpu_counts=ready.gpu_counts)

    async def deploy_profiler(self, job: Job) -> ProfilerReady:
        """Start a replica for the profile, so that live traffic neither suffers nor skews it."""
        ready = await self._start(job, ServiceSpec.of(job.record, profiler=True))
        return ProfilerReady(endpoint=ready.endpoint)

    async def _start(self, job: Job, spec: ServiceSpec) -> Ready:
        await self.capacity.take(spec.id)
        try:
            await self.serving.apply(spec)
        except NameInUseError:
            await self._call_the_deleter(spec.id)
            raise
        latest: Holdup | None = None
        said: set[str] = set()

        async def note(holdup: Holdup | None) -> None:
            nonlocal latest
            latest = holdup
            if holdup is not None and holdup.code not in said:
                said.add(holdup.code)
                await job.say(f"The service is not ready yet. {holdup.message}", "WARNING")

        try:
            async with asyncio.timeout(await self._seconds_left(job)):
                return await self.serving.wait_ready(spec, note)
        except TimeoutError as error:
            cure = "If the model needs longer to load, raise deploy_timeout_seconds."
            cause = latest or Holdup("deploy_timeout", cure)
            late = f"The inference service was not ready after {self.timeout_seconds:g} s."
            raise PermanentError(cause.code, f"{late} {cause.message}") from error

    async def _seconds_left(self, job: Job) -> float:
        """One deadline for all attempts, which leaves out the time before the service was applied.

        A killed attempt's time is not known, but the number of such attempts is bounded.
        """
        run = job.record.run_of(job.stage)
        assert run is not None
        this_run, worked = str(run.start), run.seconds or 0.0
        saved = job.saved or {}
        if saved.get("run") != this_run:
            saved = {"run": this_run, "seconds_before": worked}
            await job.save(saved)
        left: float = self.timeout_seconds - (worked - saved["seconds_before"])
        return max(left, min(self.timeout_seconds, _LAST_LOOK_SECONDS))

    async def _call_the_deleter(self, service: ServiceId) -> None:
        run = service.profiler_run or 0
        await self.records.publish(
            SubmissionAudit(
                event_id=f"{service.submission_id}.{service.generation}.replaces.{run}",
                submission_id=service.submission_id,
                generation=service.generation,
            )
        )
