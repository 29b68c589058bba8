"""Starts one inference service: a slot, then the service, then the wait within its deadline."""

import asyncio
from dataclasses import dataclass

from modelyard.errors import BusyError, ModelyardError, PermanentError
from modelyard.schemas.events import ProfilerReady, ServiceReady, SubmissionAudit
from modelyard.schemas.service import ServiceId
from modelyard.services.deployer.capacity import Capacity
from modelyard.serving import Delay, NameInUseError, NoRoomError, Ready, ServiceSpec, Serving
from modelyard.serving.engines import log_lines
from modelyard.state import State
from modelyard.worker import Job

_LAST_LOOK_SECONDS = 5.0
_LOG_LINES, _LOG_WIDTH = 200, 500  # vLLM's cause is followed by a second, long traceback
_NO_ROOM = ("no_memory", "out_of_memory", "model_too_large", "unschedulable")


@dataclass(frozen=True)
class Deployer:
    serving: Serving
    capacity: Capacity
    state: State
    timeout_seconds: float

    async def deploy(self, job: Job) -> ServiceReady:
        """Start the submission's inference service and wait until it answers."""
        try:
            ready = await self._start(job, ServiceSpec.of(job.record))
        except NoRoomError as error:
            raise NoRoomError(f"{error} It goes on by itself once there is room.") from error
        return ServiceReady(
            endpoint=ready.endpoint, gpu_counts=ready.gpu_counts, service=ready.service
        )

    async def restore(self, job: Job) -> ServiceReady:
        """Keep the last words of a service that was lost, and start it again."""
        run = job.record.run_of(job.stage)
        if run is not None and run.seconds is None:
            await self._keep_log(job, ServiceId.of(job.record))
        return await self.deploy(job)

    async def deploy_profiler(self, job: Job) -> ProfilerReady:
        """Start a replica for the profile, so that live traffic neither suffers nor skews it."""
        endpoint, live = job.record.endpoint, job.record.service
        if endpoint is None:  # a replica must not take the memory that the live service needs
            raise BusyError("restoring", "The live service is being restored.")
        try:
            ready = await self._start(job, ServiceSpec.of(job.record, profiler=True))
        except ModelyardError as error:
            if error.code not in _NO_ROOM:
                raise
            device = live.device if live else None
            return ProfilerReady(endpoint=endpoint, device=device, no_room=error.message)
        device = ready.service.device if ready.service else None
        return ProfilerReady(endpoint=ready.endpoint, device=device)

    async def _start(self, job: Job, spec: ServiceSpec) -> Ready:
        await self.state.services.join(spec.id, job.record.submission_id)
        await self.capacity.take(spec.id)
        try:
            await self.serving.apply(spec)
        except NameInUseError:
            await self._call_the_deleter(spec.id)
            raise
        try:
            return await self._wait(job, spec)
        except ModelyardError:
            await self._keep_log(job, spec.id)
            raise

    async def _keep_log(self, job: Job, service: ServiceId) -> None:
        """A service's own log is deleted with it."""
        if lines := log_lines(await self.serving.log(service)):
            end = "\n".join(line[:_LOG_WIDTH] for line in lines[-_LOG_LINES:])
            await job.say(f"The end of the log of {service.name()}:\n{end}", "WARNING")

    async def _wait(self, job: Job, spec: ServiceSpec) -> Ready:
        latest: Delay | None = None
        said: set[str] = set()

        async def note(delay: Delay | None) -> None:
            nonlocal latest
            latest = delay
            if delay is not None and delay.code not in said:
                said.add(delay.code)
                await job.say(f"The service is not ready yet. {delay.message}", "WARNING")

        try:
            async with asyncio.timeout(await self._seconds_left(job)):
                return await self.serving.wait_ready(spec, note)
        except TimeoutError as error:
            cure = "If the model needs longer to load, raise deploy_timeout_seconds."
            cause = latest or Delay("deploy_timeout", cure)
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
        await self.state.records.publish(
            SubmissionAudit(
                event_id=f"{service.key}.{service.generation}.replaces.{run}",
                submission_id=service.key,
                generation=service.generation,
            )
        )
