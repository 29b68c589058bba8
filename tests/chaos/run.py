"""One run: carry out a plan, let the faults end, and see what the world has come to."""

import asyncio
import contextlib
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from modelyard.system.tasks import guarded
from tests.chaos import verdict
from tests.chaos.faults import Faults
from tests.chaos.plan import make_plan
from tests.chaos.stack import Stack
from tests.chaos.users import Users


@dataclass
class Report:
    broken: list = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    """Only those that found something to strike."""
    submissions: int = 0
    votes: int = 0
    restarts: int = 0
    restores: int = 0
    reached: Counter = field(default_factory=Counter)
    """How often each status was reached, a failure under its code."""
    covered: Counter = field(default_factory=Counter)
    """How often there was sharing, an adapter, sleep and the like, for a fault to strike."""


@dataclass
class Run:
    seed: int
    submissions: int
    faults: int
    settle_seconds: float = 180
    only_faults: tuple = ()
    sabotage: str | None = None

    async def carry_out(self, folder, world, nats_program, weights):
        self._world, self._report, self._history = world, Report(), defaultdict(list)
        timeout = aiohttp.ClientTimeout(total=40)  # a request may wait for room and a start
        async with world, _judge() as judge, aiohttp.ClientSession(timeout=timeout) as session:
            settings = world.settings | {
                "judge": "moderation",
                "judge_url": str(judge.make_url("")),
            }
            stack = Stack(folder, nats_program, settings)
            if self.sabotage:
                (stack.armed / self.sabotage).touch()
            async with stack.running():
                self._bus = stack.state
                self._users = Users(stack, weights, session)
                await guarded(self._act(Faults(stack, world, self._records)), self._observe())
                if self._report.broken:
                    await stack.print_tasks()
        return self._finished_report(stack)

    def _records(self):
        return [revisions[-1] for revisions in self._history.values()]

    async def _observe(self):
        async for record in self._bus.records.scan(follow=True):
            revisions = self._history[record.submission_id]
            revisions.append(record)
            if record.status == "torndown" != revisions[-2:][0].status:
                self._report.broken += await verdict.survivors(self._world, record, self._records())

    async def _act(self, faults):
        rng = random.Random(self.seed)
        meanwhile = self._users.keep_voting(rng), self._users.keep_asking(self._records, rng)
        await guarded(self._follow_plan(faults), *meanwhile)
        if not await self._within_bound(self._disorder):
            for record in self._records():
                await self._users.tear_down(record)
            await self._within_bound(self._remains)

    async def _follow_plan(self, faults):
        names = list(self.only_faults or faults.all)
        async with asyncio.TaskGroup() as meanwhile:
            for step in make_plan(self.seed, self.submissions, self.faults, names):
                rng = random.Random(step.seed)
                await asyncio.sleep(step.pause)
                if step.kind == "submit":
                    if await self._within_bound(self._lack_of_room):
                        break
                    await self._users.submit(step.name, self._records(), rng)
                elif step.kind == "request":
                    meanwhile.create_task(self._users.request(step.name, self._records(), rng))
                elif step.kind == "lull":
                    await self._users.let_one_sleep(self._records)
                else:
                    meanwhile.create_task(self._strike(faults, step.name, rng))

    async def _strike(self, faults, name, rng):
        if await faults.all[name](rng):
            self._report.faults[name] += 1

    async def _within_bound(self, look):
        """Wait until `look` finds nothing wrong. What it still finds at the end is broken."""
        deadline = time.monotonic() + self.settle_seconds
        while (wrong := await look()) and time.monotonic() < deadline and not self._report.broken:
            await asyncio.sleep(0.5)
        self._report.broken += wrong
        return wrong

    async def _lack_of_room(self):
        if len(self._history) < len(self._users.submitted) - 1:
            return ["submissions are not being admitted"]
        if await self._users.make_room(self._records()):
            return []
        return [f"{r.submission_id} is stuck at {r.stage}" for r in self._records() if r.stage]

    async def _disorder(self):
        if ignored := await self._users.unanswered():
            return [f"{request.subject} {request.body} has had no answer" for request in ignored]
        await self._users.make_room(self._records())  # under a cap, one may wait for a slot
        wrong = await verdict.unsettled(self._world, self._users, self._records())
        return wrong + await verdict.miscounted(self._bus, self._users, self._records())

    async def _remains(self):
        left = [
            f"{r.submission_id} is {r.status}" for r in self._records() if r.status != "torndown"
        ]
        return left + await self._disorder()

    def _finished_report(self, stack):
        report = self._report
        report.broken += [*verdict.illegal_changes(self._history), *self._users.misled]
        report.covered.update(self._users.covered)
        report.submissions, report.votes = (
            len(self._users.submitted),
            len(self._users.votes_accepted),
        )
        report.restarts = len(stack.deaths)
        report.broken += [death for death in stack.deaths if "killed by signal 9" not in death]
        for revisions in self._history.values():
            restores = {run.start for r in revisions for run in r.stages if run.name == "restore"}
            report.restores += len(restores - {None})
            report.covered.update(_covered(revisions))
            report.reached.update(
                f"failed: {code}" if status == "failed" else status
                for _, status, code in {
                    (r.generation, r.status, r.error.code if r.status == "failed" else None)
                    for r in revisions
                }
            )
        return report


def _covered(revisions):
    served = [record for record in revisions if record.service]
    seen = {
        "shared": any(record.service.shared_with for record in served),
        "attached": any(record.attached for record in served),
        "moved to a larger service": any(len(r.ledger.shared_keys) > 1 for r in served),
        "slept": any(record.is_asleep for record in served),
        "woken": any(record.run_of("wake") for record in served),
    }
    return [name for name, happened in seen.items() if happened]


@contextlib.asynccontextmanager
async def _judge():
    """A moderation endpoint that finds all fit. A real judge would take both cores."""

    async def moderate(request):
        texts = (await request.json())["input"]
        fit = {"flagged": False, "categories": {"hate": False}, "category_scores": {"hate": 0.0}}
        return web.json_response({"results": [fit] * len(texts)})

    app = web.Application()
    app.router.add_post("/v1/moderations", moderate)
    async with TestServer(app, host="127.0.0.1") as server:
        yield server
