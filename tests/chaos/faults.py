"""The faults. Each ends by itself, and says whether it found anything to strike."""

import asyncio
import contextlib
import signal
from functools import partial

import nats.errors
import psutil

from tests.chaos.mortal import POINTS
from tests.chaos.stack import LEASE_SECONDS

_WORKER_OF = {
    "quantize": "quantizer",
    "deploy": "deployer",
    "restore": "deployer",
    "wake": "deployer",
    "deploy_profiler": "deployer",
    "check": "checker",
    "profile": "checker",
    "score": "scorer",
}


class Faults:
    def __init__(self, stack, world, records):
        self._stack, self._world, self._records = stack, world, records
        self._nats = asyncio.Lock()  # two of three must stay up, but for kill_everything
        self.all = {
            "kill_service": self.kill_service,
            "kill_busy_service": self.kill_busy_service,
            "kill_predictor": self.kill_predictor,
            "freeze_worker": self.freeze_worker,
            "kill_nats_leader": self.kill_nats_leader,
            "kill_everything": self.kill_everything,
            "repeat_and_reorder": self.repeat_and_reorder,
            **{f"crash_{point}": partial(self.crash_at, point) for point in POINTS},
            **world.faults,
        }

    async def kill_service(self, rng):
        self._stack.send(rng.choice(self._stack.service_names), signal.SIGKILL)
        return True

    async def kill_busy_service(self, rng):
        self._stack.send(self._busy_worker(rng), signal.SIGKILL)
        return True

    async def kill_predictor(self, rng):
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            rng.choice(self._world.predictors()).kill()
            return True

    async def freeze_worker(self, rng):
        name = self._busy_worker(rng)
        self._stack.send(name, signal.SIGSTOP)
        try:
            await asyncio.sleep(LEASE_SECONDS * rng.uniform(1.5, 3))
        finally:
            self._stack.send(name, signal.SIGCONT)
        return True

    async def kill_nats_leader(self, rng):
        async with self._nats:
            leader = None
            while leader is None:
                leader = await self._stack.nats_leader()
            self._stack.send(leader, signal.SIGKILL)
            await asyncio.sleep(12)
        return True

    async def kill_everything(self, rng):
        async with self._nats:
            for name in self._stack.service_names + self._stack.nats_names:
                self._stack.send(name, signal.SIGKILL)
            for predictor in self._world.predictors():
                with contextlib.suppress(psutil.NoSuchProcess):
                    predictor.kill()
            await asyncio.sleep(20)
        return True

    async def repeat_and_reorder(self, rng):
        """Send old events again, in any order, with nothing for the stream to know them by."""
        bus = self._stack.state
        last = await bus.events.last_sequence()
        recent = [message async for message in bus.events.read(after=max(0, last - 60))]
        for message in rng.sample(recent, min(len(recent), 12)):
            with contextlib.suppress(nats.errors.Error):
                await bus.link.nats.publish(message.subject, message.data)
        return bool(recent)

    async def crash_at(self, point, rng):
        trigger = self._stack.armed / point
        trigger.touch()
        for _ in range(150):
            await asyncio.sleep(0.1)
            if not trigger.exists():
                return True
        trigger.unlink(missing_ok=True)
        return False

    def _busy_worker(self, rng):
        """A replica of a service that has a stage running, if any has."""
        running = [run for r in self._records() for run in r.stages if run.state == "running"]
        names = [_WORKER_OF.get(run.name, "deleter") for run in running] or ["manager"]
        return f"{rng.choice(names)}-{rng.randrange(2)}"
