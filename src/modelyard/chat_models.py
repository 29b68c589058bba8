"""Turns a record into a model that can be chatted with."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from modelyard.backends import open_store
from modelyard.bus import Bus
from modelyard.errors import TemporaryError
from modelyard.prompts.chat import ChatModel
from modelyard.prompts.tokenizer import ChatTokenizer, load_tokenizer
from modelyard.schemas.record import Record
from modelyard.settings import Settings
from modelyard.stores import ArtifactStore

_TOKENIZERS_KEPT = 16


class ChatModels:
    """Shares one connection pool, and the tokenizers of the artifacts used last."""

    def __init__(
        self, session: aiohttp.ClientSession, store: ArtifactStore, timeout: float
    ) -> None:
        self._session = session
        self._store = store
        self._timeout = timeout
        self._tokenizers: OrderedDict[str, ChatTokenizer] = OrderedDict()

    async def of(self, record: Record) -> ChatModel:
        if record.endpoint is None or record.artifact is None:
            raise TemporaryError(
                "no_service", f"{record.submission_id} has no inference service right now."
            )
        return ChatModel(
            self._session,
            record.endpoint,
            record.submission_id,
            await self._tokenizer(record.artifact.key),
            record.formatter,
            record.generation_params,
            timeout=self._timeout,
        )

    async def _tokenizer(self, key: str) -> ChatTokenizer:
        tokenizer = self._tokenizers.pop(key, None) or await load_tokenizer(self._store, key)
        self._tokenizers[key] = tokenizer
        if len(self._tokenizers) > _TOKENIZERS_KEPT:
            self._tokenizers.popitem(last=False)
        return tokenizer


@asynccontextmanager
async def open_chat_models(settings: Settings, bus: Bus) -> AsyncIterator[ChatModels]:
    # The pool has no limit, so that one stuck model cannot use up the others' connections.
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        open_store(settings, bus.installation) as store,
    ):
        yield ChatModels(session, store, settings.request_timeout_seconds)
