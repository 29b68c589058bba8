"""Starts one inference service: room, then the service, then the wait within its deadline."""

import asyncio
import math
import time
from dataclasses import dataclass

import structlog

from modelyard.errors import BusyError, ModelyardError, PermanentError
from modelyard.schemas.events import ProfilerReady, ServiceReady, SubmissionAudit
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import StageDelayed
from modelyard.services.deployer.profiles import profiled_alike
from modelyard.services.deployer.room import Room
from modelyard.services.deployer.sharing import Sharing
from modelyard.serving import Delay, NameInUseError, Ready, ServiceSpec, Serving
from modelyard.serving.engines import blames_the_context, log_lines
from modelyard.state import State
from modelyard.worker import Job

log = structlog.get_logger()

_LAST_LOOK_SECONDS = 5.0
_SCHEDULER_SECONDS = 10  # for a pod to be given the room that was made for it
_LOG_LINES, _LOG_WIDTH = 200, 500  # vLLM's cause is followed by a second, long traceback
_NO_ROOM = ("no_memory", "out_of_memory", "model_too_large", "unschedulable")


@dataclass(frozen=True)
class Deployer:
    serving: Serving
    room: Room
    sharing: Sharing
    state: State
    timeout_seconds: float
    wake_seconds: float
    max_context: int

    async def deploy(self, job: Job) -> ServiceReady:
        """Start or wake the submission's inference service, and wait until it answers."""
        await self.sharing.join(job)
        spec = ServiceSpec.of(job.record, max_context=self.max_context)
        try:
            ready = await self._start(job, spec)
        except ModelyardError as error:
            if spec.wanted_context <= spec.max_model_len or not blames_the_context(error):
                raise
            await self.state.services.mark_short(spec.id)
            needed = f"the {spec.max_model_len:,} tokens that it needs"
            await job.say(f"The engine refused its context. Trying with just {needed}.", "WARNING")
            ready = await self._start(job, spec)
        return await self.sharing.open_to(job, ready)

    async def wake(self, job: Job) -> ServiceReady:
        """A request is held for it. So once the record says why it waits, it does not back off."""
        until = time.monotonic() + self.wake_seconds
        while True:
            try:
                return await self.deploy(job)
            except BusyError:
                if not job.record.waits_for_room or time.monotonic() >= until:
                    raise
            await asyncio.sleep(0.5)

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
        shares = self.sharing.enabled and job.record.ledger.address is not None
        if shares and (other := await profiled_alike(self.state, job.record)):
            return ProfilerReady(endpoint=endpoint, device=live and live.device, profile_of=other)
        spec = ServiceSpec.of(job.record, profiler=True)
        await self.state.services.join(spec.id, job.record.submission_id)
        try:
            ready = await self._start(job, spec)
        except ModelyardError as error:
            if error.code not in _NO_ROOM:
                raise
            device = live.device if live else None
            return ProfilerReady(endpoint=endpoint, device=device, no_room=error.message)
        if adapter := job.record.attached:
            await self.serving.attach(spec.id, ready.endpoint, adapter)
        device = ready.service.device if ready.service else None
        return ProfilerReady(endpoint=ready.endpoint, device=device)

    async def _start(self, job: Job, spec: ServiceSpec) -> Ready:
        try:
            await self.room.apply(job, spec)
        except NameInUseError:
            await self._call_the_deleter(job, spec.id)
            raise
        try:
            return await self._wait(job, spec)
        except ModelyardError as error:
            if not isinstance(error, BusyError):
                await self._keep_log(job, spec.id)
            raise

    async def _keep_log(self, job: Job, service: ServiceId) -> None:
        """A service's own log is deleted with it. It can tell of any user's adapters and chats."""
        if not (lines := log_lines(await self.serving.log(service))):
            return
        end = "\n".join(line[:_LOG_WIDTH] for line in lines[-_LOG_LINES:])
        users, title = (
            await self.state.services.of(service),
            f"The end of the log of {service.name()}",
        )
        if any(user.developer_uid != job.record.developer_uid for user in users):
            log.warning(f"{title}:\n{end}")
            await job.say(f"{title} is in the deployer's log, since others use it too.", "WARNING")
        else:
            await job.say(f"{title}:\n{end}", "WARNING")

    async def _wait(self, job: Job, spec: ServiceSpec) -> Ready:
        latest: Delay | None = None
        said: set[str] = set()
        clock, room_made = asyncio.get_running_loop().time, -math.inf

        async def note(delay: Delay | None) -> None:
            nonlocal latest, room_made
            latest = delay
            wants_room = delay is not None and delay.wants_room and not spec.id.is_profiler
            if job.record.waits_for_room and not wants_room:
                await self._start_the_clock(job)
            await _show(job, delay)
            if delay is not None and wants_room and clock() - room_made > _SCHEDULER_SECONDS:
                await self.room.make_for_a_pod(job, spec.id, delay)
                room_made = clock()
            if delay is not None and delay.code not in said:
                said.add(delay.code)
                await job.say(f"The service is not ready yet. {delay.message}", "WARNING")

        try:
            async with asyncio.timeout(await self._seconds_left(job)):
                ready = await self.serving.wait_ready(spec, note)
        except TimeoutError as error:
            if job.stage == "wake" and latest is not None and latest.wants_room:
                raise BusyError("no_memory", latest.message) from error
            cure = "If the model needs longer to load, raise deploy_timeout_seconds."
            cause = latest or Delay("deploy_timeout", cure)
            late = f"The inference service was not ready after {self.timeout_seconds:g} s."
            raise PermanentError(cause.code, f"{late} {cause.message}") from error
        if latest is not None:
            await _show(job, None)
        return ready

    async def _seconds_left(self, job: Job) -> float:
        """One deadline for all attempts, which leaves out the time before the service had room.

        A killed attempt's time is not known, but the number of such attempts is bounded.
        """
        run = job.record.run_of(job.stage)
        assert run is not None
        if (saved := job.saved or {}).get("run") != str(run.start):
            await self._start_the_clock(job)
        elif not job.record.waits_for_room:
            left: float = self.timeout_seconds - ((run.seconds or 0) - saved["seconds_before"])
            return max(left, min(self.timeout_seconds, _LAST_LOOK_SECONDS))
        return self.timeout_seconds

    async def _start_the_clock(self, job: Job) -> None:
        """That also takes from the record what it had waited for."""
        run = job.record.run_of(job.stage)
        assert run is not None
        await job.save({"run": str(run.start), "seconds_before": run.seconds or 0.0})

    async def _call_the_deleter(self, job: Job, service: ServiceId) -> None:
        run = service.profiler_run or 0
        await self.state.records.publish(
            SubmissionAudit(
                event_id=f"{service.key}.{service.generation}.replaces.{run}",
                submission_id=job.record.submission_id,
                generation=job.record.generation,
            )
        )


async def _show(job: Job, delay: Delay | None) -> None:
    """Put what holds the service up on the record, unless that says what room it waits for."""
    run, code = job.record.run_of(job.stage), delay.code if delay else None
    if run is not None and run.code != code and not (delay and job.record.waits_for_room):
        note = delay.message if delay else None
        await job.commit(StageDelayed(stage=job.stage, code=code, note=note))
