"""Passes a build's progress on to its job, and tells the record of each layer that is saved."""

import asyncio
from functools import partial
from typing import NoReturn

from modelyard.schemas.progress import Progress
from modelyard.services.quantizer.calibration import CALIBRATING
from modelyard.services.quantizer.steps import StepClock
from modelyard.worker import Job


class JobProgress:
    def __init__(self, job: Job, key: str) -> None:
        self._job, self._key = job, key
        self._layers: int = (job.saved or {}).get(key, 0)
        self._advanced = asyncio.Event()
        self.on_layer = StepClock(self._step)
        self.on_bytes = self.on_layer.between(partial(job.progress, unit="bytes"))

    async def keep_saving(self) -> NoReturn:
        """After a save, earlier deaths no longer count against `max_attempts`."""
        while True:
            await self._advanced.wait()
            self._advanced.clear()
            await self._job.save({self._key: self._layers})

    def _step(self, step: Progress) -> None:
        self._job.report(step)
        # Only what no attempt has reached counts, or one that always dies there would never fail.
        if step.doing == CALIBRATING and step.done > self._layers:
            self._layers = step.done
            self._advanced.set()
