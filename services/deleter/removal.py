"""Removes what a submission holds. Each step returns only once its object is seen to be gone."""

from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from modelyard.errors import TemporaryError
from modelyard.schemas.events import SubmissionTorndown
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import BUILDING_STAGES, STAGES, StageFinished
from modelyard.serving import Serving
from modelyard.state.artifacts import ArtifactUsers
from modelyard.state.services import ServiceUsage, ServiceUsers
from modelyard.stores import ArtifactStore
from modelyard.system.tasks import for_each
from modelyard.worker import Job

_AT_ONCE = 32


@dataclass(frozen=True)
class Remover:
    serving: Serving
    store: ArtifactStore
    artifacts: ArtifactUsers
    services: ServiceUsers

    async def tear_down(self, job: Job) -> SubmissionTorndown:
        """Remove the service, then every artifact that no other submission uses."""
        await self._remove_service(job)
        for digest in job.record.ledger.claims:
            await self.leave_artifact(digest, job.record)
        return SubmissionTorndown()

    async def release(self, job: Job) -> StageFinished:
        """Remove the service of a failed or inactive submission, and any unfinished artifact."""
        await self._remove_service(job)
        record = job.record
        for digest in record.ledger.claims:
            if not record.holds(digest):
                await self.leave_artifact(digest, record)
        return StageFinished(stage="release")

    async def remove_profiler(self, job: Job) -> StageFinished:
        await job.builders_stopped(["deploy_profiler"])
        await self.remove_if_unwanted(ServiceId.of(job.record, profiler=True))
        return StageFinished(stage="remove_profiler")

    async def remove_if_unwanted(self, service: ServiceId) -> None:
        if not await self.services.wanting(service):
            await self.services.in_turn(service, partial(self.serving.delete, service))
            await self.services.forget(service)

    async def remove_if_left(self, key: str) -> ServiceUsage | None:
        """Drop those who have left a shared service, and remove it with the last."""

        async def remove() -> ServiceUsage | None:
            usage = await self.services.drop_departed(key)
            if usage is not None and usage.id.generation > 1:
                await self.serving.delete(replace(usage.id, generation=usage.id.generation - 1))
            return usage

        return await self.services.in_turn(ServiceId(key, 1), remove)

    async def leave_artifact(self, digest: str, record: Record) -> None:
        for key in await self.artifacts.leave(digest, record.submission_id, record.generation):
            await self.remove_artifact(key)
            await self.artifacts.note_gone(key)

    async def remove_artifact(self, key: str) -> None:
        await self.serving.detach(key)
        await self.store.delete(key)
        if await self.store.exists(key):
            raise TemporaryError(
                "artifact_remains", f"{self.store.uri(key)} is still there after its deletion."
            )

    async def _remove_service(self, job: Job) -> None:
        later = [run.name for run in job.record.stages if run.name not in STAGES]  # they may build
        await job.builders_stopped([*BUILDING_STAGES, *later])
        record = job.record
        own = ServiceId(record.submission_id, record.generation)
        alone = map(self.remove_if_unwanted, (own, ServiceId.of(record, profiler=True)))
        await each_for_itself([*alone, *map(self.remove_if_left, record.ledger.shared_keys)])
        if record.run_of("deploy") is not None:
            stays = await self.services.wanting(ServiceId.of(record))
            await job.say(f"The inference service {'stays for others' if stays else 'is gone'}.")


async def each_for_itself(removals: Iterable[Awaitable[object]]) -> None:
    """Run all to their end, so that a stuck one holds up no other. Then raise the first error."""
    errors: dict[int, Exception] = {}

    async def remove(numbered: tuple[int, Awaitable[object]]) -> None:
        number, removal = numbered
        try:
            await removal
        except Exception as error:  # noqa: BLE001 - raised below
            errors[number] = error

    await for_each(enumerate(removals), remove, _AT_ONCE)
    if errors:
        raise errors[min(errors)]  # the same one each time, so that it alerts once
