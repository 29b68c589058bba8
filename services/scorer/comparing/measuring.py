"""Gets each candidate's losses and replies as it becomes ready, on one service at a time."""

import asyncio
import contextlib
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from modelyard.errors import BusyError, ModelyardError, PermanentError
from modelyard.inference.chat import ChatModel
from modelyard.inference.flags import flags_of, marked
from modelyard.inference.held_out import loss_of, reply_to
from modelyard.inference.models import ChatModels
from modelyard.schemas.comparison import Written
from modelyard.schemas.examples import Example
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.services.scorer.comparing.work import Work
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.comparisons import BUILT_IN, Setups
from modelyard.state.findings import Losses, digest
from modelyard.system.tasks import for_each, stop
from modelyard.system.threads import off_loop
from modelyard.worker.setbacks import backoff
from modelyard.worker.turns import compared_first_lease, load_lease

_LOOK_SECONDS = 0.1
_AT_ONCE = 32
_REPLIES_A_TURN = 256
_TAKEN = "Another is sending to the service."
_LONGEST_REPLY = 65_536  # characters
_OF_THE_EXAMPLE = ("too_long", "bad_request", "bad_chat_template")


@dataclass
class _Candidate:
    record: Record
    holding_back_its_check: asyncio.Task[None] | None = None
    setups: Setups | None = None
    """None until it is known which weights it has."""
    has_losses: bool = False
    unscorable: str | None = None
    """Why it can score no row at all."""
    replies: dict[int, Written] = field(default_factory=dict)
    setbacks: int = 0

    @property
    def name(self) -> str:
        return self.record.submission_id


class Measurer:
    def __init__(
        self,
        work: Work,
        examples: Sequence[Example],
        replies: int,
        state: State,
        settings: Settings,
        models: ChatModels,
    ) -> None:
        self._work, self._examples = work, examples
        self._state, self._settings, self._models = state, settings, models
        self._scored = [number for number, each in enumerate(examples) if each.scored_turns]
        # A file may be sorted by topic. The built-in prompts are varied from the first on.
        numbers = list(range(len(examples)))
        if work.entry.comparison.data_name != BUILT_IN:
            random.Random(0).shuffle(numbers)
        self._asked = numbers[:replies]
        self._left: dict[str, _Candidate] = {}

    async def measure(self) -> None:
        """Until each candidate has its setups in the entry, or an error in its row."""
        entry, holds = self._work.entry, list[asyncio.Task[None]]()
        names = [row.submission_id for row in entry.comparison.rows if row.error is None]
        records = await self._state.records.each(it for it in names if it not in entry.setups)
        self._left = {name: _Candidate(record) for name, record in records.items() if record}
        for name in records.keys() - self._left.keys():
            self._work.show_row(name, error="Its record has a later release's format. Upgrade.")
        try:
            for each in self._left.values():
                if each.record.status == "pending":
                    each.holding_back_its_check = asyncio.create_task(self._hold_back(each.name))
                    holds.append(each.holding_back_its_check)
            while await self._look():
                await self._take_a_turn()
        finally:
            await stop(holds)

    async def _hold_back(self, name: str) -> None:
        """Unless another comparison does."""
        with contextlib.suppress(ModelyardError):
            for_ever = asyncio.Event().wait
            await self._state.leases.holding(compared_first_lease(name), for_ever, busy=name)

    async def _look(self) -> bool:
        """Settle those that need nothing more, or can give nothing. False once none is left."""
        for name, record in (await self._state.records.each(self._left)).items():
            each = self._left[name]
            each.record = record or each.record
            if (setups := _setups(each.record)) != each.setups:
                each.setups, each.has_losses, each.replies = setups, False, {}
                if setups is not None:
                    await self._recall(each, setups)
            if each.setups and each.has_losses and len(each.replies) == len(self._asked):
                self._finish(each, each.setups)
            elif each.record.status not in ("pending", "deployed"):
                failed = each.record.status == "failed" and each.record.status_reason
                self._give_up(each, failed or each.record.why_not_serving)
        return bool(self._left)

    async def _recall(self, each: _Candidate, setups: Setups) -> None:
        kept = (await self._work.findings.replies(setups.replies)).items()
        asked = {*self._asked}
        each.replies = {n: reply for n, reply in kept if n in asked and not reply.is_makeshift}
        each.has_losses = not self._scored
        await self._recall_losses(each, setups)

    async def _recall_losses(self, each: _Candidate, setups: Setups) -> None:
        if (losses := await self._work.findings.losses(setups.losses)) is None:
            return
        may_take_more = not _is_reachable(each.record) or each.record.context > losses.context
        if losses.left_out and may_take_more:
            return
        each.has_losses = True
        if tokens := sum(losses.tokens):
            self._work.show_row(each.name, loss=sum(losses.sums) / tokens)
            self._work.show(loss_unit="nats per token")
        else:
            each.unscorable = next(iter(losses.left_out.values()), "Their replies are empty.")

    async def _take_a_turn(self) -> None:
        """On what is awake before what would have to be woken, and for losses before replies."""
        left = sorted(self._left.values(), key=lambda it: (it.record.is_asleep, it.has_losses))
        # A new candidate keeps its memory until it is measured, and a wake may need that memory.
        may_wake = all(each.record.status != "pending" for each in left)
        by_service = defaultdict(list)
        for each in left:
            if (
                each.setups
                and _is_reachable(each.record)
                and (may_wake or not each.record.is_asleep)
            ):
                by_service[load_lease(each.record)].append(each)
        for lease, users in by_service.items():
            try:
                if not await self._holds_up_a_stranger(users[0].record):
                    turn = partial(self._turn, users)
                    return await self._state.leases.holding(lease, turn, busy=_TAKEN)
            except BusyError as error:
                if error.message != _TAKEN:
                    break
        waiting = left[0].record
        run = waiting.run_of(waiting.stage or "")
        where = f", at its {run.label} stage. {run.note or ''}" if run else "'s service."
        self._work.progress(f"Waiting for {waiting.submission_id}{where}".strip(), 0, 0)
        return await asyncio.sleep(_LOOK_SECONDS)

    async def _holds_up_a_stranger(self, record: Record) -> bool:
        """Whether a submission that no comparison is measuring waits to be checked there."""
        own = {row.submission_id for row in self._work.entry.comparison.rows}
        for user in await self._state.services.wanting(ServiceId.of(record)):
            waits = user.submission_id not in own and user.is_due("check", user.generation)
            lease = compared_first_lease(user.submission_id)
            if waits and not await self._state.leases.is_held(lease):
                return True
        return False

    async def _turn(self, users: Sequence[_Candidate]) -> None:
        """The replies of a service's users are asked for together, so that its batch stays full."""
        errors: dict[str, ModelyardError] = {}

        async def attempt(step: tuple[_Candidate, Callable[[], Awaitable[None]]]) -> None:
            try:
                if step[0].name not in errors:
                    await step[1]()
            except BusyError:
                raise
            except ModelyardError as error:
                errors[step[0].name] = error

        if unscored := [each for each in users if not each.has_losses]:
            await attempt((unscored[0], partial(self._score, unscored[0])))
        else:
            asks = [(it, n) for it in users for n in self._asked if n not in it.replies]
            at_once = max(1, _AT_ONCE // max(each.record.best_of for each in users))
            await for_each(
                ((it, partial(self._ask, it, n)) for it, n in asks[:_REPLIES_A_TURN]),
                attempt,
                at_once,
            )
        for name, error in errors.items():
            (each := self._left[name]).setbacks += 1
            if isinstance(error, PermanentError) or each.setbacks >= self._settings.max_attempts:
                self._give_up(each, error.message)
            else:
                await asyncio.sleep(backoff(each.setbacks, self._settings.max_backoff_seconds))

    async def _score(self, each: _Candidate) -> None:
        assert each.setups is not None
        await self._recall_losses(each, each.setups)  # the members of a sweep share them
        if not each.has_losses:
            await self._work.findings.keep_losses(each.setups.losses, await self._losses(each))
            self._work.bore_fruit()
            await self._recall_losses(each, each.setups)

    async def _losses(self, each: _Candidate) -> Losses:
        model, count = await self._models.acquire(each.record), len(self._examples)
        sums, tokens, left_out, done = [0.0] * count, [0] * count, dict[int, str](), 0
        candidates = len(self._work.entry.comparison.rows)
        before = candidates - sum(not it.has_losses for it in self._left.values())

        async def score(number: int) -> None:
            nonlocal done
            rows = len(self._scored)
            self._work.progress("Held-out loss", before * rows + done, candidates * rows)
            try:
                loss = await loss_of(self._examples[number], model, each.record.context)
                sums[number], tokens[number] = loss
            except PermanentError as error:
                if error.code not in _OF_THE_EXAMPLE:
                    raise
                left_out[number] = error.message[:160]
            done += 1

        await score(self._scored[0])  # alone, so that the rest find their common start in the cache
        await for_each(self._scored[1:], score, _AT_ONCE)
        return Losses(sums=sums, tokens=tokens, left_out=left_out, context=each.record.context)

    async def _ask(self, each: _Candidate, number: int) -> None:
        assert each.setups is not None
        total = len(self._work.entry.comparison.rows) * len(self._asked)
        missing = sum(len(self._asked) - len(it.replies) for it in self._left.values())
        self._work.progress("Replies", total - missing, total)
        model = await self._models.acquire(each.record)
        written = await _written(self._examples[number], model, number)
        await self._work.findings.keep_reply(each.setups.replies, number, written)
        each.replies[number], each.setbacks = written, 0
        self._work.bore_fruit()

    def _finish(self, each: _Candidate, setups: Setups) -> None:
        work, replies = self._work, [each.replies[number] for number in self._asked]
        refusals = [reply.refusal for reply in replies if reply.refusal]
        if len(refusals) == len(replies):
            return self._give_up(each, f"It could be asked none of the prompts. {refusals[0]}")
        if each.unscorable and work.entry.comparison.judge is None:
            return self._give_up(each, f"It can score none of the rows. {each.unscorable}")
        if each.unscorable:
            work.note(f"{each.name} can score none of the rows. {each.unscorable}")
        for note in dict.fromkeys(note for reply in replies for note in reply.notes):
            work.note(f"For some candidates and prompts: {note}")
        work.show_row(each.name, flags=marked([it.flags for it in replies if not it.refusal]))
        work.entry = work.entry.but(setups=work.entry.setups | {each.name: setups})
        return self._settle(each)

    def _give_up(self, each: _Candidate, why: str) -> None:
        self._work.show_row(each.name, error=why[:500], flags=each.record.flags, loss=None)
        self._settle(each)

    def _settle(self, each: _Candidate) -> None:
        if each.holding_back_its_check:
            each.holding_back_its_check.cancel()
        del self._left[each.name]


async def _written(example: Example, model: ChatModel, seed: int) -> Written:
    try:
        reply = await reply_to(example, model, seed)
    except PermanentError as error:
        if error.code not in _OF_THE_EXAMPLE:
            raise
        refusal = error.message[:200]
        return Written(text="", refusal=refusal, notes=[f"No reply could be asked for. {refusal}"])
    flags = await off_loop(lambda: flags_of(reply, model))
    notes = [*reply.notes, *filter(None, [reply.ranking_note])]
    text, is_makeshift = reply.text[:_LONGEST_REPLY], reply.ranking_note is not None
    return Written(text=text, flags=flags, notes=notes, is_makeshift=is_makeshift)


def _is_reachable(record: Record) -> bool:
    """It answers from before its stress check."""
    checking = record.is_due("check", record.generation) and record.wants_service
    return record.is_serving or (checking and record.endpoint is not None)


def _setups(record: Record) -> Setups | None:
    if record.artifact is None or record.is_due("quantize", record.generation):
        return None
    losses = digest(record.artifact.digest, record.weights.digest, record.formatter)
    sampling = record.generation_params, record.preset
    reward = record.reward_repo, record.submission.reward_formatter
    return Setups(losses=losses, replies=digest(losses, sampling, reward))
