"""Has a damaged artifact made again, while the stage that was to load it waits."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from modelyard.errors import BusyError
from modelyard.schemas.events import ModelDamaged
from modelyard.stores.integrity import DamagedArtifactError
from modelyard.worker import Job

T = TypeVar("T")


def minding_damage(
    handler: Callable[[Job], Awaitable[T]],
) -> Callable[[Job], Coroutine[Any, Any, T]]:
    async def handle(job: Job) -> T:
        if job.record.is_due("remake", job.record.generation):
            raise BusyError("remaking", "Its artifact is being made again.")
        try:
            return await handler(job)
        except DamagedArtifactError as error:
            await job.commit(ModelDamaged(reason=error.message))
            raise  # which counts as an attempt, so a disk that keeps failing ends the stage

    return handle
