"""`acquire`, the one way to reach a submission's model."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from modelyard.errors import BusyError, ModelyardError, PermanentError, TemporaryError
from modelyard.inference.chat import ChatModel, Ranker
from modelyard.inference.completions import Target, open_session
from modelyard.inference.meter import Meter, unmetered
from modelyard.inference.rewards import RewardLine
from modelyard.inference.routing import Routing
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.inference.tokenizer_cache import TokenizerCache
from modelyard.schemas.events import Artifact, ModelDamaged
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import ArtifactNeeded
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.activity import Activity
from modelyard.state.records import Records
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import DamagedArtifactError, check_store
from modelyard.stores.opening import open_store
from modelyard.system.tasks import stop


@dataclass
class ChatModels:
    """Shares one connection pool, and the tokenizers of the artifacts used last."""

    _session: aiohttp.ClientSession
    _store: ArtifactStore
    _rewards: RewardLine
    _routing: Routing
    _activity: Activity
    _settings: Settings
    _records: Records
    meters: Callable[[str], Meter]
    """By submission."""
    _counting: set[asyncio.Task[None]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._tokenizers = TokenizerCache(self._store)

    async def acquire(
        self,
        record: Record,
        *,
        rewards: bool = True,
        for_profile: bool = False,
        retries: bool = True,
    ) -> ChatModel:
        """Something to send the submission's prompts to. Each counts as a use, and wakes it.

        Without `rewards`, the scorer is never asked to rank the samples. Without `retries`, as
        for a profile, a request that loses its server fails, and goes to no other replica.
        """
        endpoint = record.profiler_endpoint if for_profile else record.endpoint
        if endpoint is None or record.artifact is None:
            raise TemporaryError(
                "no_service", f"{record.submission_id} has no inference service right now."
            )
        replica = Target(endpoint, record.served_as(ServiceId.of(record, profiler=True)))
        live = not for_profile or record.profiles_live
        model = ChatModel(
            self._session,
            endpoint,
            record.submission_id,
            await self._tokenizer(record, record.artifact),
            record.formatter,
            record.generation_params,
            timeout=self._settings.request_timeout_seconds,
            ranker=await self._ranker(record) if rewards and record.best_of > 1 else None,
            reach=partial(self.hold, record) if live else lambda: nullcontext(replica),
            whole_turns=record.preset == "assistant",
            meter=self.meters(record.submission_id),
        )
        model.client.retries = retries and not for_profile
        return model

    def hold(self, record: Record) -> AbstractAsyncContextManager[Target]:
        """Where to send one request of the submission's."""
        # In a task of its own, so that no reply waits for it.
        self._counting.add(task := asyncio.create_task(self._count(record.submission_id)))
        task.add_done_callback(self._counting.discard)
        return self._routing.hold(record)

    async def aclose(self) -> None:
        await self._routing.aclose()
        if self._counting:
            await stop((await asyncio.wait(self._counting, timeout=1))[1])

    async def _tokenizer(self, record: Record, artifact: Artifact) -> ChatTokenizer:
        try:
            return await self._tokenizers.of(artifact.key)
        except DamagedArtifactError as error:
            await check_store(self._store, artifact, record.submission_id)
            needed = ArtifactNeeded(generation=record.generation)
            if isinstance(now := await self._records.commit(record.submission_id, needed), Record):
                raise PermanentError("not_deployed", now.why_not_serving) from error
            damaged = ModelDamaged(generation=record.generation, reason=error.message)
            if not isinstance(await self._records.commit(record.submission_id, damaged), Record):
                message = f"{record.submission_id} has just been taken down."
                raise PermanentError("not_deployed", message) from error
            raise BusyError("remaking", damaged.describe()) from error

    async def _count(self, submission_id: str) -> None:
        with suppress(ModelyardError):
            await self._activity.note_request(submission_id)

    async def _ranker(self, record: Record) -> Ranker | None:
        known = record.reward_repo or self._settings.default_reward_repo
        if not (known or await self._rewards.default_repo()):
            return None
        seconds = self._settings.reward_timeout_seconds
        return partial(self._rewards.ask, record.submission_id, seconds=seconds)


@asynccontextmanager
async def open_chat_models(
    settings: Settings, state: State, meters: Callable[[str], Meter] = lambda _: unmetered
) -> AsyncIterator[ChatModels]:
    async with (
        open_session(pooled=not settings.on_cluster) as session,
        open_store(settings, state.installation) as store,
    ):
        rewards = await RewardLine.open(state.link)
        routing = Routing(state, settings.wake_timeout_seconds)
        models = ChatModels(
            session, store, rewards, routing, state.activity, settings, state.records, meters
        )
        async with aclosing(models):
            yield models
