"""The scorer on the bus: it scores and compares deployed models, and ranks their samples."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from pydantic import ValidationError

from modelyard.errors import BusyError, ModelyardError, PermanentError, TemporaryError
from modelyard.inference.completions import open_session
from modelyard.inference.models import ChatModels, open_chat_models
from modelyard.inference.rewards import RewardLine, RewardRequest
from modelyard.schemas.events import ComparisonRequested, ModelScored, SubmissionDeployed
from modelyard.schemas.prompting import Conversation, Message
from modelyard.schemas.record import Record
from modelyard.schemas.score import Ranking
from modelyard.schemas.stages import RewardTried
from modelyard.services.scorer.comparing.job import Comparer
from modelyard.services.scorer.conversations import SHIPPED, Deck, read_deck
from modelyard.services.scorer.judges import Judge, method_of
from modelyard.services.scorer.loading import load_judge
from modelyard.services.scorer.moderation import ModerationJudge
from modelyard.services.scorer.rewards import Rewards
from modelyard.services.scorer.scoring import judged_batch
from modelyard.services.scorer.tally import Tally
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.comparisons import Comparisons
from modelyard.state.journal import LogLine
from modelyard.system.threads import off_loop
from modelyard.worker import Job, Reaction, Service, stage_routes
from modelyard.worker.turns import in_turn

_COMPARISONS_AT_ONCE = 8  # most of the time they wait, for a deployment or for a judge
_PATIENCE_SHARE = 0.9  # of a chat's, so that it hears why it gets no ranking
_TRIAL = Conversation(chat_history=[Message(sender="user", message="Hello!")])


@contextlib.asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    line = await RewardLine.open(state.link)
    async with (
        open_chat_models(settings, state) as models,
        open_session() as session,
        contextlib.aclosing(Rewards(settings)) as rewards,
    ):
        remote = ModerationJudge(session, settings) if settings.judge == "moderation" else None
        scorer = Scorer(models, rewards, state, settings, remote)
        slots = settings.evaluation_jobs
        async with line.answering(scorer.rank, settings.default_reward_repo):
            trial = Reaction(SubmissionDeployed, scorer.try_reward_model, slots)
            comparisons = await Comparisons.open(state)
            comparer = Comparer(state, settings, comparisons, models, rewards, session)
            compare = Reaction(ComparisonRequested, comparer.compare, _COMPARISONS_AT_ONCE)
            yield Service([*stage_routes("scorer", score=(scorer.score, slots)), trial, compare])


@dataclass
class Scorer:
    models: ChatModels
    rewards: Rewards
    state: State
    settings: Settings
    judge: Judge | None
    """None until a score first needs the judge's model."""
    _loading: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def score(self, job: Job) -> ModelScored:
        """Judge the live model's replies until its score is known well enough."""
        if job.record.endpoint is None:
            raise _service_is_away()
        return await in_turn(self.state.leases, self.settings, partial(self._score, job))

    async def rank(self, request: RewardRequest) -> Ranking:
        """Answer a chat, beside whatever score is running."""
        record = await self.state.records.get(request.submission_id)
        if record is None:
            raise PermanentError("not_found", f"There is no submission {request.submission_id}.")
        try:
            async with asyncio.timeout(request.seconds * _PATIENCE_SHARE):
                return await self._ranked(record, request.conversation, request.replies)
        except TimeoutError as error:
            late = f"took longer than {request.seconds:g} s"
            state = late if self.rewards.is_loaded(record) else "is still loading"
            raise TemporaryError("no_reward", f"The reward model {state}.") from error

    async def try_reward_model(self, event: SubmissionDeployed) -> None:
        """Load it before the first chat, and tell the submitter's log if it is of no use."""
        record = await self.state.records.get(event.submission_id or "")
        if record is None or not record.wants_service or not self.rewards.applies_to(record):
            return
        try:
            await self._ranked(record, _TRIAL, ["Hello."])
            line = LogLine(entry="The reward model is ready to choose among samples.")
        except ModelyardError as error:
            fallback = "Until then, samples are ranked by log-probability."
            line = LogLine(level="ERROR", entry=f"{error.message} {fallback}")
        await self.state.journal.write(record.submission_id, line, once=f"{event.event_id}.reward")

    async def _ranked(
        self, record: Record, conversation: Conversation, replies: Sequence[str]
    ) -> Ranking:
        """It also keeps the record true to whether the reward model can be loaded."""

        async def note(error: str | None) -> None:
            if error != record.reward_error:
                tried = RewardTried(generation=record.generation, error=error)
                await self.state.records.commit(record.submission_id, tried)

        try:
            ranking = await self.rewards.rank(record, conversation, replies)
        except ModelyardError as error:
            await note(None if self.rewards.is_loaded(record) else error.message)
            raise
        await note(None)
        return ranking

    async def _score(self, job: Job) -> ModelScored:
        settings = self.settings
        deck = await off_loop(partial(read_deck, settings.score_conversations or SHIPPED))
        judge = await self._loaded_judge(job)
        tally = _tally_so_far(job, method_of(judge, settings, deck.digest))
        while not tally.stopped_by(settings):
            tally = await self._with_batch(job, judge, deck, tally)
            await job.save(tally.model_dump(mode="json"))
        score = tally.score(judge.name, settings)
        if score.reason:
            await job.say(score.reason, "WARNING")
        return ModelScored(family_friendly=score)

    async def _with_batch(self, job: Job, judge: Judge, deck: Deck, tally: Tally) -> Tally:
        record, most = job.record, self.settings.score_max_replies
        model = await self.models.acquire(record, rewards=False) if record.endpoint else None
        if model is None or not await model.client.is_healthy():
            raise _service_is_away()
        if self.rewards.applies_to(record):  # directly, for a score can wait where a chat cannot
            model.ranker = partial(self.rewards.rank, record)
        started = time.monotonic()
        outcomes = await judged_batch(
            model,
            judge,
            deck,
            range(tally.asked, min(most, tally.asked + self.settings.score_batch)),
            self.settings.score_concurrency,
            lambda done: job.progress(tally.asked + done, most, "replies at most"),
        )
        return tally.with_batch(outcomes, time.monotonic() - started)

    async def _loaded_judge(self, job: Job) -> Judge:
        async with self._loading:
            if self.judge is None:
                await job.say(f"Loading the judge {self.settings.judge_repo}.")
                self.judge = await load_judge(self.settings)
            return self.judge


def _tally_so_far(job: Job, method: str) -> Tally:
    with contextlib.suppress(ValidationError):  # nothing is saved, or by another version
        if (saved := Tally.model_validate(job.saved)).method == method:
            return saved
    return Tally(method=method)


def _service_is_away() -> BusyError:
    return BusyError(
        "no_service", "The inference service is away. The score goes on when it is back."
    )
