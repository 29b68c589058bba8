"""Gets each candidate's losses and replies as it becomes ready, on one service at a time."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from modelyard.errors import BusyError, ModelyardError, PermanentError
from modelyard.inference.chat import ChatModel
from modelyard.inference.flags import flags_of, marked
from modelyard.inference.held_out import loss_of, reply_to, scored_turns
from modelyard.inference.models import ChatModels
from modelyard.schemas.comparison import Written
from modelyard.schemas.examples import Example
from modelyard.schemas.record import Record
from modelyard.services.scorer.comparing.work import Work
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.comparisons import BUILT_IN, Setups
from modelyard.state.findings import Losses, digest
from modelyard.system.tasks import for_each, stop
from modelyard.system.threads import off_loop
from modelyard.worker.setbacks import backoff
from modelyard.worker.turns import load_lease, losses_first_lease

_LOOK_SECONDS = 0.1
_AT_ONCE, _LIGHT_AT_ONCE = 32, 16
_LONGEST_REPLY = 65_536  # characters
_OF_THE_EXAMPLE = ("too_long", "bad_request", "bad_chat_template")


@dataclass
class _Candidate:
    record: Record
    holding_back_its_check: asyncio.Task[None] | None = None
    setups: Setups | None = None
    """None until it is known which weights it has."""
    has_losses: bool = False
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
        self._at_once = _LIGHT_AT_ONCE if settings.light else _AT_ONCE
        self._scored = [number for number, each in enumerate(examples) if scored_turns(each)]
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
        try:
            for each in self._left.values():
                if self._scored and each.record.status == "pending":
                    each.holding_back_its_check = asyncio.create_task(self._hold_back(each.name))
                    holds.append(each.holding_back_its_check)
            while await self._look():
                await self._take_a_turn()
        finally:
            await stop(holds)

    async def _hold_back(self, name: str) -> None:
        with contextlib.suppress(
            ModelyardError
        ):  # another comparison does, or its check goes first
            for_ever = asyncio.Event().wait
            await self._state.leases.holding(losses_first_lease(name), for_ever, busy=name)

    async def _look(self) -> bool:
        """Settle those that need nothing more, or can give nothing. False once none is left."""
        for name, record in (await self._state.records.each(self._left)).items():
            each = self._left[name]
            each.record = record or each.record
            if (setups := _setups(each.record)) != each.setups:
                each.setups, each.has_losses, each.replies = setups, False, {}
                if setups is not None:
                    await self._recall(each, setups)
            if each.setups and each.has_losses and {*self._asked} <= each.replies.keys():
                self._finish(each, each.setups)
            elif each.record.status not in ("pending", "deployed"):
                failed = each.record.status == "failed" and each.record.status_reason
                self._give_up(each, failed or each.record.why_not_serving)
        return bool(self._left)

    async def _recall(self, each: _Candidate, setups: Setups) -> None:
        each.replies = await self._work.findings.replies(setups.replies)
        losses = await self._work.findings.losses(setups.losses)
        each.has_losses = losses is not None or not self._scored
        if losses is not None:
            self._show_loss(each, losses)

    async def _take_a_turn(self) -> None:
        """Losses before replies, and what is awake before what would have to be woken."""
        left = sorted(self._left.values(), key=lambda each: each.record.is_asleep)
        reachable = [each for each in left if each.setups and _is_reachable(each.record)]
        scorable = [each for each in reachable if not each.has_losses]
        if not scorable:
            done = (each.holding_back_its_check for each in left if each.has_losses)
            await stop(filter(None, done))
        deployed = [each for each in reachable if each.has_losses and each.record.is_serving]
        turns = [(each, self._score) for each in scorable] + [(it, self._ask) for it in deployed]
        for each, step in sorted(turns, key=lambda turn: turn[0].record.is_asleep):
            with contextlib.suppress(BusyError):
                work = partial(self._trying, each, step)
                return await self._state.leases.holding(load_lease(each.record), work, busy="")
        waiting = next((each.record for each in left if not each.record.is_serving), left[0].record)
        run = waiting.run_of(waiting.stage or "")
        why = f"is at its {run.label} stage. {run.note or ''}" if run else "waits for its turn."
        self._progress(f"{waiting.submission_id} {why}".strip())
        return await asyncio.sleep(_LOOK_SECONDS)

    async def _trying(
        self, each: _Candidate, step: Callable[[_Candidate], Awaitable[None]]
    ) -> None:
        try:
            await step(each)
        except BusyError:
            raise
        except ModelyardError as error:
            each.setbacks += 1
            if isinstance(error, PermanentError) or each.setbacks >= self._settings.max_attempts:
                self._give_up(each, error.message)
            else:
                await asyncio.sleep(backoff(each.setbacks, self._settings.max_backoff_seconds))

    async def _score(self, each: _Candidate) -> None:
        assert each.setups is not None
        if await self._work.findings.losses(each.setups.losses) is None:  # a sweep shares them
            await self._work.findings.keep_losses(each.setups.losses, await self._losses(each))
            self._work.bore_fruit()
        await self._recall(each, each.setups)

    async def _losses(self, each: _Candidate) -> Losses:
        model, count = await self._models.acquire(each.record), len(self._examples)
        sums, tokens, left_out, done = [0.0] * count, [0] * count, dict[int, str](), 0

        async def score(number: int) -> None:
            nonlocal done
            try:
                loss = await loss_of(self._examples[number], model, each.record.context)
                sums[number], tokens[number] = loss
            except PermanentError as error:
                if error.code not in _OF_THE_EXAMPLE:
                    raise
                left_out[number] = error.message[:200]
            done += 1
            self._progress(f"{each.name} has scored {done:,} of {len(self._scored):,} rows.")

        await for_each(self._scored, score, self._at_once)
        return Losses(sums=sums, tokens=tokens, left_out=left_out)

    async def _ask(self, each: _Candidate) -> None:
        assert each.setups is not None
        model, setup = await self._models.acquire(each.record), each.setups.replies

        async def ask(number: int) -> None:
            self._progress(
                f"{each.name} has given {len(each.replies)} of {len(self._asked)} replies."
            )
            written = await _written(self._examples[number], model, number)
            await self._work.findings.keep_reply(setup, number, written)
            each.replies[number], each.setbacks = written, 0
            self._work.bore_fruit()

        numbers = [number for number in self._asked if number not in each.replies]
        await for_each(numbers, ask, max(1, self._at_once // each.record.best_of))

    def _show_loss(self, each: _Candidate, losses: Losses) -> None:
        if tokens := sum(losses.tokens):
            self._work.show_row(each.name, loss=sum(losses.sums) / tokens)
            self._work.show(loss_unit="nats per token")

    def _finish(self, each: _Candidate, setups: Setups) -> None:
        work, replies = self._work, [each.replies[number] for number in self._asked]
        refusals = [reply.refusal for reply in replies if reply.refusal]
        if len(refusals) == len(replies):
            return self._give_up(each, f"It could be asked none of the prompts. {refusals[0]}")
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

    def _progress(self, doing: str) -> None:
        total = len(self._work.entry.comparison.rows)
        self._work.progress(f"{doing} Candidates done", total - len(self._left), total)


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
    return Written(text=reply.text[:_LONGEST_REPLY], flags=flags, notes=notes)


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
