"""A comparison as a job: under a lease, taken up again after a death, and ended by a cancel."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import aiohttp
import structlog

from modelyard.arena.racing import Pair
from modelyard.bus.leases import LeaseLostError
from modelyard.errors import BlockedError, BusyError, ModelyardError, PermanentError
from modelyard.inference.models import ChatModels
from modelyard.schemas.comparison import Comparison
from modelyard.schemas.events import BattleVoted, ComparisonRequested
from modelyard.services.scorer.comparing.answer import answer, contenders
from modelyard.services.scorer.comparing.judges import (
    THE_OWNER,
    PairJudge,
    chat_judge,
    reward_judge,
)
from modelyard.services.scorer.comparing.judging import Referee
from modelyard.services.scorer.comparing.measuring import Measurer
from modelyard.services.scorer.comparing.work import OvertakenError, Work
from modelyard.services.scorer.rewards import Rewards
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.comparisons import Comparisons, Entry, comparison_lease, judge_key_name
from modelyard.state.findings import digest
from modelyard.system.tasks import guarded
from modelyard.system.threads import off_loop

log = structlog.get_logger()

_WATCH_SECONDS = 0.25
_REPLIES_WITHOUT_A_JUDGE = 16


@dataclass(frozen=True)
class Comparer:
    state: State
    settings: Settings
    comparisons: Comparisons
    models: ChatModels
    rewards: Rewards
    session: aiohttp.ClientSession

    async def compare(self, event: ComparisonRequested) -> None:
        name = event.comparison_id
        structlog.contextvars.bind_contextvars(comparison_id=name)
        try:
            attempt = partial(self._attempt, name)
            await self.state.leases.holding(comparison_lease(name), attempt, busy="It is at work.")
        except LeaseLostError as error:
            raise BusyError(error.code, error.message) from error
        except PermanentError as error:
            log.warning("Dropped an event.", reason=error.message)

    async def _attempt(self, name: str) -> None:
        entry = await self.comparisons.change(name, _begun)
        if entry.comparison.status == "running":
            work = Work(entry, self.comparisons, self.comparisons.findings(entry.comparison))
            with contextlib.suppress(OvertakenError):
                await self._run(work)
            entry = await self.comparisons.entry(name)
        if entry.comparison.is_over:
            await self.comparisons.close(entry.comparison)

    async def _run(self, work: Work) -> None:
        most = self.settings.max_attempts
        try:
            if work.entry.fruitless_attempts > most:
                died = f"The scorer died {most} times at it. The usual cause is too little memory."
                raise PermanentError("keeps_dying", died)
            await guarded(self._work(work), _watch(work))
        except OvertakenError:
            raise
        except asyncio.CancelledError:
            with contextlib.suppress(TimeoutError):  # a graceful stop is no death
                await asyncio.wait_for(self.comparisons.change(work.name, _forgiven), 2)
            raise
        except Exception as error:
            if not isinstance(error, ModelyardError):
                log.exception("Comparing has a bug.")
            cause = str(error) if isinstance(error, ModelyardError) else _own_error(error)
            waits = isinstance(error, BlockedError | BusyError)
            spent = work.entry.fruitless_attempts >= most and not waits
            if not (spent or isinstance(error, PermanentError)):
                await work.set_back(cause, counts=not waits)
                raise BusyError("set_back", cause) from error
            work.show(status="failed", error=cause[:2000], progress=None)
        await work.save()

    async def _work(self, work: Work) -> None:
        work.entry = work.entry.but(keeps_text=self.settings.keep_battle_text)
        examples = await work.findings.examples(work.entry.comparison.examples)
        judge = await self._judge(work.entry.comparison)  # first, so that a wrong one fails at once
        asked = len(examples) if judge else min(len(examples), _REPLIES_WITHOUT_A_JUDGE)
        await Measurer(work, examples, asked, self.state, self.settings, self.models).measure()
        setups, race = work.entry.setups, None
        if judge and len(able := contenders(work.entry.comparison.rows)) > 1:
            replies = {name: await work.findings.replies(setups[name].replies) for name in able}
            referee = Referee(work, judge, examples, replies)
            if (race := await referee.run()) is None:
                return
            await self._count_as_votes(work.entry, judge, referee.verdicts)
        kept = {name: await work.findings.losses(each.losses) for name, each in setups.items()}
        losses = {name: each for name, each in kept.items() if each and any(each.tokens)}
        found = await off_loop(lambda: answer(work.entry.comparison, examples, losses, race))
        work.show(status="done", progress=None, **found)

    async def _judge(self, comparison: Comparison) -> PairJudge | None:
        if (choice := comparison.judge) is None or choice.kind == "me":
            return THE_OWNER if choice else None
        if choice.kind == "reward":
            trusted = comparison.developer_uid is None
            return await reward_judge(choice, self.rewards, trusted=trusted)
        key = await self.state.source_tokens.get(judge_key_name(comparison.comparison_id))
        timeout = self.settings.request_timeout_seconds
        return await chat_judge(choice, self.session, key.token if key else None, timeout)

    async def _count_as_votes(
        self, entry: Entry, judge: PairJudge, verdicts: Mapping[Pair, float]
    ) -> None:
        """Only in the operator's own comparisons, and for a judge that the operator has named."""
        comparison, named = entry.comparison, self.settings.compare_judges_that_rate
        if comparison.developer_uid or not comparison.judge or comparison.judge.name not in named:
            return
        records = await self.state.records.each(entry.setups)
        groups = {name: record.ranking_group for name, record in records.items() if record}
        for (number, a, b), share in verdicts.items():
            if groups[a] == groups[b]:
                battle_id = digest(comparison.data_id, judge.key, number, sorted((a, b)))
                vote = BattleVoted(
                    event_id=f"vote.{battle_id}",
                    battle_id=battle_id,
                    model_a=a,
                    model_b=b,
                    winner="tie" if share == 0.5 else "model_a" if share > 0.5 else "model_b",
                    ranking_group=groups[a],
                    voter=f"model:{judge.name}"[:200] if judge.ask else "operator",
                )
                await self.state.records.publish(vote)


def _begun(entry: Entry) -> Entry:
    if entry.comparison.status not in ("queued", "running"):
        return entry
    return entry.showing(status="running").but(fruitless_attempts=entry.fruitless_attempts + 1)


def _forgiven(entry: Entry) -> Entry:
    return entry.but(fruitless_attempts=max(0, entry.fruitless_attempts - 1))


async def _watch(work: Work) -> NoReturn:
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        await work.save(interim=True)


def _own_error(error: Exception) -> str:
    what = f"{type(error).__name__}: {error}"
    return f"modelyard met an error of its own ({what}). The scorer's log has the traceback."
