"""Turns a record into a model that can be chatted with."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from modelyard.backends import open_store
from modelyard.bus import Bus
from modelyard.bus.rewards import RewardLine
from modelyard.errors import TemporaryError
from modelyard.prompts.chat import ChatModel, Ranker
from modelyard.prompts.completions import open_session
from modelyard.prompts.tokenizer_cache import TokenizerCache
from modelyard.schemas.record import Record
from modelyard.settings import Settings
from modelyard.stores import ArtifactStore


class ChatModels:
    """Shares one connection pool, and the tokenizers of the artifacts used last."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        store: ArtifactStore,
        rewards: RewardLine,
        settings: Settings,
    ) -> None:
        self._session = session
        self._rewards = rewards
        self._settings = settings
        self._tokenizers = TokenizerCache(store)

    async def of(self, record: Record, *, rewards: bool = True) -> ChatModel:
        """Without `rewards`, the scorer is never asked to rank the samples."""
        if record.endpoint is None or record.artifact is None:
            raise TemporaryError(
                "no_service", f"{record.submission_id} has no inference service right now."
            )
        return ChatModel(
            self._session,
            record.endpoint,
            record.submission_id,
            await self._tokenizers.of(record.artifact.key),
            record.formatter,
            record.generation_params,
            timeout=self._settings.request_timeout_seconds,
            ranker=await self._ranker(record) if rewards and record.best_of > 1 else None,
        )

    async def _ranker(self, record: Record) -> Ranker | None:
        known = record.reward_repo or self._settings.default_reward_repo
        if not (known or await self._rewards.default_repo()):
            return None
        seconds = self._settings.reward_timeout_seconds
        return partial(self._rewards.ask, record.submission_id, seconds=seconds)


@asynccontextmanager
async def open_chat_models(settings: Settings, bus: Bus) -> AsyncIterator[ChatModels]:
    async with (
        open_session() as session,
        open_store(settings, bus.installation) as store,
    ):
        yield ChatModels(session, store, await RewardLine.open(bus.link), settings)
