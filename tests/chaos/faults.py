"""The faults. Each ends by itself, and says whether it found anything to strike."""

import asyncio
import contextlib
import json
import signal
import struct
from functools import partial

import nats.errors

from modelyard.state.intake import Envelope
from tests.chaos.disks import cut_power
from tests.chaos.mortal import POINTS
from tests.chaos.patience import insist, soon
from tests.chaos.processes import kill, kill_all, send
from tests.chaos.stack import LEASE_SECONDS
from tests.chaos.verdict import Rule

SHARES = {
    "kill_service": 8,
    "kill_busy_service": 14,
    "kill_predictor": 9,
    "freeze_worker": 7,
    **{f"crash_{point}": 5 for point in POINTS},
    "repeat_and_reorder": 7,
    "clock_forward": 4,
    "clock_back": 4,
    "flip_bytes": 5,
    "later_fields": 4,
    "later_stage": 3,
    "later_event": 3,
    "old_gateway": 0,
    **dict.fromkeys(("api_down", "api_slow", "s3_down", "s3_slow"), 1),
    **dict.fromkeys(("kill_nats", "kill_up", "kill_everything", "partition"), 1),
    **dict.fromkeys(("fill_disk", "fill_nats_disk", "power_cut_of_one"), 1),
    "power_cut": 2,
}
"""How often each comes. One with no share comes once."""

QUICK = tuple(
    name
    for name in SHARES
    if not name.startswith(("fill_", "kill_")) or name in ("kill_busy_service", "kill_predictor")
)
"""Outages come one at a time, so a short run has only the power cut."""

_STEPS = (5, 5, 60, 600, 3600)
_FURTHEST_FROM_S3 = 600  # it refuses a request that is a quarter of an hour off
_BREATH_SECONDS = 3


class Faults:
    def __init__(self, stack, history, world, verdict, after_outage):
        self._stack, self._world, self._history, self._verdict = stack, world, history, verdict
        self._processes, self._after_outage = stack.processes, after_outage
        self._frozen, self._no_outage = set(), asyncio.Lock()
        outages = {"kill_everything": self.kill_everything, **stack.bus.faults}
        if stack.bus.disks[0].can_fill:
            outages["fill_nats_disk"] = self.fill_nats_disk
        if stack.bus.disks[0].can_fill and world.disks:
            outages["fill_disk"] = self.fill_disk
        if stack.bus.disks[0].can_lose_power:
            outages["power_cut"] = self.power_cut
        self.all = {
            "kill_service": partial(self.kill_one, self._processes.services),
            "kill_busy_service": partial(self.kill_one, self._processes.busy),
            "kill_predictor": partial(self.kill_one, self._processes.predictors),
            "freeze_worker": self.freeze_worker,
            **{f"crash_{point}": partial(self.crash_at, point, asyncio.Lock()) for point in POINTS},
            "repeat_and_reorder": self.repeat_and_reorder,
            "clock_forward": partial(self.step_clock, 1),
            "clock_back": partial(self.step_clock, -1),
            "flip_bytes": self.flip_bytes,
            **{name: partial(self._outage, fault) for name, fault in outages.items()},
            **world.faults,
        }

    async def kill_one(self, among, rng):
        return (pids := await soon(among)) and kill([rng.choice(sorted(pids))])

    async def freeze_worker(self, rng):
        pids = await soon(lambda: sorted(set(self._processes.busy()) - self._frozen))
        if not (pids and send(pid := rng.choice(pids), signal.SIGSTOP)):
            return False
        self._frozen.add(pid)
        try:
            await asyncio.sleep(LEASE_SECONDS * rng.uniform(1.2, 2.5))
        finally:
            self._frozen.remove(pid)
            if pid in self._processes.services():
                send(pid, signal.SIGCONT)
        return True

    async def crash_at(self, point, turn, rng):
        trigger = self._stack.folder / "armed" / point
        async with turn:
            trigger.touch()
            try:
                return await soon(lambda: not trigger.exists())
            finally:
                trigger.unlink(missing_ok=True)

    async def repeat_and_reorder(self, rng):
        """Send old events again, in any order, with nothing for the stream to know them by."""
        state = self._stack.state

        async def read():
            after = max(0, await state.events.last_sequence() - 60)
            return [message async for message in state.events.read(after=after)]

        recent = [
            m for m in await insist(read) if not Envelope("", m.data, 0).is_of_a_later_release
        ]
        sent = 0
        for message in rng.sample(recent, min(len(recent), 8)):
            with contextlib.suppress(nats.errors.Error, TimeoutError):
                await state.link.jetstream.publish(message.subject, message.data)
                sent += 1
        return sent

    async def step_clock(self, direction, rng):
        clocks, is_one = self._stack.clocks, self._world.is_one_machine
        machine = 0 if is_one else rng.randrange(2)
        ends = [clocks.offsets[machine] + direction * step for step in _STEPS]
        if ends := [end for end in ends if is_one or abs(end) <= _FURTHEST_FROM_S3]:
            clocks.set(machine, rng.choice(ends))
        return ends

    async def flip_bytes(self, rng):
        """In an artifact that is in use. Its servers are then killed, to have it loaded again."""
        records = await soon(lambda: [r for r in self._history.records() if r.is_serving])
        if not records:
            return False
        record = rng.choice(records)
        key = rng.choice((record.artifact, record.weights)).key
        names = [
            n for n in (await self._world.artifacts()).get(key, ()) if n.endswith(".safetensors")
        ]
        data = names and await self._world.read(key, names[0])
        if not data or data in self._verdict.rotten:
            return False
        self._verdict.rotten.add(data := _with_signs_flipped(data))
        if not await self._world.rot(key, names[0], data):
            return False
        served = record.ledger.service.key if record.ledger.service else record.submission_id
        servers = self._processes.predictors().items()
        kill([pid for pid, words in servers if {served, f"{served}.base"} & set(words)])
        return True

    async def kill_everything(self, rng):
        with self._processes.held():
            await kill_all(self._processes.everyone)
        return True

    async def power_cut(self, rng):
        with self._processes.held():
            await kill_all(self._processes.everyone)
            self._stack.note_power_cut(cut_power(self._stack.disks))
        return True

    async def fill_disk(self, rng):
        with self._world.disks[0].full():
            await asyncio.sleep(rng.uniform(3, 6))
        return True

    async def fill_nats_disk(self, rng):
        """It counts once a server has found the disk full. The only server's must be named."""

        def news(logs, words):
            def count():
                return sum(log.read_text().count(words) for log in self._processes.logs.glob(logs))

            before = count()
            return lambda: count() > before

        bus, is_felt = self._stack.bus, news("nats*.log", "no space left")
        disk, is_named = rng.choice(bus.disks), news("up.log", "is full")
        with disk.full():
            if (struck := await soon(is_felt)) and bus.servers == 1:
                unnamed = not await soon(is_named, 30)
                self._verdict.judge(Rule.ERRORS, ["NATS's full disk is not named"] * unnamed)
            await asyncio.sleep(rng.uniform(2, 5))
        await bus.after_full_disk(disk)
        return struck

    async def _outage(self, fault, rng):
        """One at a time, since two of three servers must stay up. Other faults go on meanwhile."""
        async with self._no_outage:
            await self._stack.is_up.wait()
            struck = await fault(rng)
            await self._after_outage()
            await asyncio.sleep(_BREATH_SECONDS)
        return struck


def _with_signs_flipped(data):
    """Such that it still loads, and gives other answers: the last norm, or a LoRA's B."""
    (length,) = struct.unpack_from("<Q", data)
    flipped = bytearray(data)
    for name, tensor in json.loads(data[8 : 8 + length]).items():
        if name == "model.norm.weight" or "lora_B" in name:
            start, end = (8 + length + offset for offset in tensor["data_offsets"])
            width = 4 if tensor["dtype"] == "F32" else 2
            for at in range(start + width - 1, end, width):
                flipped[at] ^= 0x80
    assert flipped != data
    return bytes(flipped)
