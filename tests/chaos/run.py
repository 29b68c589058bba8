"""One run: users and faults at once, then no more faults, then what the world has come to."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from modelyard.system.tasks import guarded
from tests.chaos import faults, forks, users
from tests.chaos.audit import Audit
from tests.chaos.buses import LocalStack, ThreeServers
from tests.chaos.cluster import Cluster
from tests.chaos.history import History
from tests.chaos.one_machine import OneMachine
from tests.chaos.patience import StuckError, TooSlowError, fair_sleep, insist, within
from tests.chaos.plan import steps
from tests.chaos.planted import BUGS
from tests.chaos.processes import Processes
from tests.chaos.retraining import retrain
from tests.chaos.stack import Stack
from tests.chaos.verdict import Rule, Verdict
from tests.chaos.versions import Versions

LAYOUTS = (
    ("cluster", Cluster, ThreeServers),
    ("`modelyard up`", OneMachine, LocalStack),
    ("one machine, three NATS", OneMachine, ThreeServers),
    ("`modelyard up`", OneMachine, LocalStack),
)
"""By the seed, modulo four."""

_FAULT_PACE, _USER_PACE = 0.45, 0.7
_MOST_AT_ONCE = 12
_ROUNDS_FOR_BUGS = 15


@dataclass
class Report:
    seed: int
    layout: str
    seconds: float = 0
    faults: Counter = field(default_factory=Counter)
    """Only those that found something to strike."""
    submissions: int = 0
    votes: int = 0
    kills: int = 0
    reached: Counter = field(default_factory=Counter)
    """How often each status was reached, a failure under its code."""
    covered: Counter = field(default_factory=Counter)
    """How often there was sharing, an adapter, sleep and the like, for a fault to strike."""
    looks: dict = field(default_factory=dict)
    """How often each rule was checked."""
    broken: dict = field(default_factory=dict)
    """The rule of each finding."""
    too_slow: str | None = None
    """What had not happened yet, if the machine was too busy to tell."""


class _OverError(Exception):
    pass


@dataclass
class Run:
    seed: int
    faults: int
    patience: float
    only_faults: tuple | None = None
    bugs: tuple = ()

    async def carry_out(self, folder, disk, nats_program, weights):
        layout, make_world, make_bus = LAYOUTS[self.seed % len(LAYOUTS)]
        self._report, self._verdict, began = Report(self.seed, layout), Verdict(), time.monotonic()
        self._weights, processes = weights, Processes(folder)
        for name in self.bugs:
            (folder / "planted" / name).touch()
        timeout = aiohttp.ClientTimeout(total=15)  # a request may wait for room and a start
        async with (
            make_world(processes, disk) as world,
            _judge() as judge,
            aiohttp.ClientSession(timeout=timeout) as session,
        ):
            stack = Stack(processes, world, {"judge": "moderation", "judge_url": judge})
            async with stack.running(make_bus(stack, disk, nats_program), self.patience):
                self._stack, self._history = stack, History(stack.state.records.stream)
                self._users = users.Users(stack, weights, self._history, self._verdict, session)
                self._audit = Audit(
                    stack, world, weights, self._history, self._users, self._verdict
                )
                await self._act_and_judge(world)
        self._report.seconds = time.monotonic() - began
        return self._finished_report()

    async def _act_and_judge(self, world):
        watching = self._history.follow(self._audit.on_change), self._end_early()
        try:
            await guarded(self._act(world), *watching)
        except* _OverError:
            pass
        except* StuckError as stuck:
            self._verdict.judge(Rule.NOTHING_LOST, _messages(stuck))
        except* TooSlowError as slow:
            self._report.too_slow = _messages(slow)[0]
        await self._audit.traces()
        if self._verdict.broken and not self.bugs:
            await self._stack.print_tasks()

    async def _end_early(self):
        """Once every planted bug has been caught."""
        while True:
            await asyncio.sleep(0.5)
            if self.bugs and all(BUGS[name].is_among(self._verdict.broken) for name in self.bugs):
                raise _OverError

    async def _act(self, world):
        rng, people = random.Random(self.seed), self._users
        await people.sign_up()
        meanwhile = people.keep_voting(rng), people.keep_asking(rng), self._keep_reading_traces()
        await guarded(self._use_and_strike(world), *meanwhile)
        await self._settle(self._audit.disorder)
        for record in self._history.records():
            if record.is_serving:
                await people.send_markup(record, rng)
        await insist(self._audit.stored_secrets)
        await self._settle(self._audit.remains)
        retraining = retrain(self._stack, self._weights, self._history, people, self._verdict, rng)
        await within(self.patience, retraining, lambda: "a retrained model is never rated")
        await self._settle(self._audit.remains)

    async def _keep_reading_traces(self):
        while True:
            await asyncio.sleep(1 if self.bugs else 10)
            await self._audit.traces()

    async def _use_and_strike(self, world):
        async with asyncio.TaskGroup() as tasks:
            await self._use(tasks, tasks.create_task(self._strike_all(world)))

    async def _use(self, tasks, striking):
        """Until the faults are over, and everything has been done at least once."""
        for _ in range(2):
            await self._users.do("new", random.Random(self.seed))
        # One round may not show each of several bugs, and the run ends as soon as all are caught.
        least = len(users.SHARES) * (_ROUNDS_FOR_BUGS if len(self.bugs) > 1 else 1)
        for number, step in enumerate(steps(self.seed, users.SHARES)):
            if striking.done() and number >= least:
                return
            await asyncio.sleep(step.pause * _USER_PACE)
            if step.name in users.ARRIVALS:
                await within(self.patience, self._wait_for_room(), self._stuck)
            doing = self._users.do(step.name, random.Random(step.seed))
            tasks.create_task(within(3 * self.patience, doing, f"{step.name} never ends".__str__))

    async def _wait_for_room(self):
        while not await self._users.make_room():
            await asyncio.sleep(0.2)

    def _stuck(self):
        runs = {r.submission_id: r.run_of(r.stage) for r in self._history.records() if r.stage}
        return f"no submission gets any further: {runs}"

    async def _strike_all(self, world):
        given = self._stack, self._history
        every = faults.Faults(*given, world, self._verdict, self._after_outage).all
        every |= Versions(*given, self._users, self._verdict, self.patience).faults
        wanted = every.keys() & (every if self.only_faults is None else self.only_faults)
        shares = {name: share for name, share in faults.SHARES.items() if name in wanted}
        struck, striking = self._report.faults, set()

        async def strike(name, rng):
            await self._stack.is_up.wait()
            struck[name] += bool(await every[name](rng))

        async with asyncio.TaskGroup() as tasks:

            def begin(name, seed):
                striking.add(task := tasks.create_task(strike(name, random.Random(seed))))
                task.add_done_callback(striking.discard)

            if shares.pop("old_gateway", None) is None:
                self._users.is_upgraded.set()
            else:
                begin("old_gateway", self.seed)
            for step in steps(self.seed, shares):
                await fair_sleep(step.pause * _FAULT_PACE)  # or a slow machine would do no work
                while striking and len(striking) >= min(
                    _MOST_AT_ONCE, self.faults - struck.total()
                ):
                    await asyncio.wait(striking, return_when=asyncio.FIRST_COMPLETED)
                if struck.total() >= self.faults:
                    break
                begin(step.name, step.seed)

    async def _after_outage(self):
        """NATS must come back whole, and with all that it had acknowledged."""
        seen, bus = (self._users.last_sent, self._history.last), self._stack.bus
        troubles = ["it does not answer"]

        async def heal():
            nonlocal troubles
            await asyncio.sleep(0.5)
            while troubles := await insist(bus.troubles):
                await asyncio.sleep(0.3)

        await within(self.patience, heal(), lambda: f"NATS does not come back whole: {troubles}")
        await self._settle(lambda: self._audit.lost_tails(*seen))

    async def _settle(self, look):
        """Wait until `look` finds nothing wrong. What it still finds in the end is broken."""
        wrong = {Rule.NOTHING_LOST: ["NATS does not answer"]}

        async def until_right():
            nonlocal wrong
            while any((wrong := await insist(look)).values()):
                await asyncio.sleep(0.3)

        with contextlib.suppress(StuckError):
            await within(self.patience, until_right(), lambda: str(wrong))
        for rule, findings in wrong.items():
            self._verdict.judge(rule, findings)
        if any(wrong.values()):
            raise _OverError

    def _finished_report(self):
        report, verdict = self._report, self._verdict
        report.broken = {finding: rule.value for finding, rule in verdict.broken.items()}
        report.looks = {rule.value: verdict.looks[rule] for rule in Rule}
        report.covered.update(self._stack.covered, comparisons=len(self._users.comparisons))
        report.submissions = len(self._history.revisions)
        report.votes = len(self._users.votes_accepted)
        report.kills = sum(status < 0 for status, _ in forks.ended(self._stack.folder))
        for revisions in self._history.revisions.values():
            records = [revision.record for revision in revisions]
            report.covered.update(_covered(records))
            report.reached.update(
                f"failed: {code}" if status == "failed" else status
                for _, status, code in {
                    (r.generation, r.status, r.error.code if r.status == "failed" else None)
                    for r in records
                }
            )
        return report


def _messages(error):
    inner = getattr(error, "exceptions", None)
    return [text for each in inner for text in _messages(each)] if inner else [str(error)]


def _covered(records):
    served = [record for record in records if record.service]
    seen = {
        "shared": any(record.service.shared_with for record in served),
        "attached": any(record.attached for record in served),
        "moved to a larger service": any(len(r.ledger.shared_keys) > 1 for r in served),
        "slept": any(record.is_asleep for record in served),
        "woken": any(record.run_of("wake") for record in served),
        "restored": any(record.run_of("restore") for record in records),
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
        yield str(server.make_url(""))
