"""Reaches the deployed models, and notes which of them are in use."""

import aiohttp

from modelyard.inference.chat import ChatModel
from modelyard.inference.completions import CompletionsClient
from modelyard.inference.models import ChatModels
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.record import Record
from modelyard.state.activity import Activity


class Inference:
    def __init__(
        self, models: ChatModels, session: aiohttp.ClientSession, activity: Activity, timeout: float
    ) -> None:
        self._models = models
        self._session = session
        self._activity = activity
        self._timeout = timeout
        self._asked: set[str] = set()

    async def chat_model(self, record: Record, params: GenerationParams | None = None) -> ChatModel:
        self._asked.add(record.submission_id)
        if params is not None:
            record = record.model_copy(update={"generation_params": params})
        return await self._models.of(record)

    def completions(self, record: Record) -> CompletionsClient:
        assert record.endpoint is not None
        self._asked.add(record.submission_id)
        return CompletionsClient(
            self._session, record.endpoint, record.submission_id, timeout=self._timeout
        )

    async def note_requests(self) -> None:
        """A chore, so that no reply waits on the bus."""
        while self._asked:
            await self._activity.note_request(self._asked.pop())
