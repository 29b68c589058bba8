"""The transport that talks straight to the bus, with the operator's rights."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from typing import TYPE_CHECKING, Any

from modelyard.client.account import Account
from modelyard.errors import PermanentError, TemporaryError
from modelyard.schemas import events
from modelyard.schemas.arena import VoteFormat
from modelyard.schemas.calibration import CalibrationData
from modelyard.schemas.prompting import Conversation
from modelyard.schemas.record import Record
from modelyard.schemas.sweep import Sweep
from modelyard.services.gateway.artifact_files import StoredArtifacts
from modelyard.services.gateway.sweeps import submit_sweep
from modelyard.settings import Settings
from modelyard.state import State, open_state
from modelyard.state.calibration_data import KeptData
from modelyard.state.comparisons import Comparisons
from modelyard.state.intake import Envelope
from modelyard.state.journal import LogLine, Progress
from modelyard.state.keys import Keys
from modelyard.stores.opening import open_store

if TYPE_CHECKING:
    from modelyard.arena.leaderboard import Row
    from modelyard.inference.chat import Reply
    from modelyard.inference.models import ChatModels


class OverNats:
    def __init__(
        self, settings: Settings, state: State, resources: contextlib.AsyncExitStack
    ) -> None:
        self._settings = settings
        self._state = state
        self._resources = resources
        self._opening = asyncio.Lock()
        self._models: ChatModels | None = None
        self._comparisons: Comparisons | None = None

    async def submit(
        self, created: events.SubmissionCreated, hub_token: str | None, local: Collection[str]
    ) -> Record:
        return await self._state.requests.submit(created, hub_token)

    async def submit_sweep(
        self, sweep: Sweep, hub_token: str | None, local: Collection[str], *, internal: bool
    ) -> list[Record]:
        members = sweep.members(is_internal_developer=internal)
        return await submit_sweep(self._state, members, hub_token)

    async def keep_data(self, data: CalibrationData, developer: str | None) -> str:
        return await (await KeptData.open(self._state.link, developer)).keep(data)

    async def members(self, sweep_id: str) -> list[Record]:
        found = (each async for each in self.records() if each.submission.sweep_id == sweep_id)
        return list({record.submission_id: record async for record in found}.values())

    async def versions(self, stem: str, most: int) -> list[Record]:
        return await self._state.intake.latest_of(stem, most)

    async def account(self) -> Account:
        return Account()

    async def ask(self, record: Record, request: events.Request) -> Record:
        return await self._state.requests.ask(record, request)

    async def get(self, submission_id: str) -> Record | None:
        return await self._state.records.get(submission_id)

    async def newest(self, limit: int, skip: int) -> tuple[list[Record], int]:
        return await self._state.records.newest(limit, skip)

    def records(self) -> AsyncGenerator[Record]:
        return self._state.records.scan()

    def watch(self, submission_id: str) -> AsyncGenerator[Record]:
        return self._state.records.scan(submission_id, follow=True)

    def progress(self, submission_id: str) -> AsyncGenerator[Progress]:
        return self._state.journal.progress(submission_id)

    def logs(self, submission_id: str, *, follow: bool) -> AsyncGenerator[LogLine]:
        return self._state.journal.lines(submission_id, follow=follow)

    async def tail(self, *, from_start: bool) -> AsyncGenerator[dict[str, Any]]:
        state = self._state
        after = 0 if from_start else await state.events.last_sequence()
        async with contextlib.aclosing(state.events.read(after=after, follow=True)) as messages:
            async for message in messages:
                sequence = message.metadata.sequence.stream
                yield await state.intake.shown(Envelope(message.subject, message.data, sequence))

    async def name_and_sleep(self, submission_id: str) -> tuple[str, bool]:
        record = await self._serving(submission_id)
        return record.model_name, record.is_asleep

    async def chat(self, submission_id: str, conversation: Conversation) -> "Reply":
        from modelyard.inference.models import open_chat_models  # slow, and only chat needs it
        from modelyard.system.connections import never_connected

        async with self._opening:
            if self._models is None:
                opening = open_chat_models(self._settings, self._state)
                self._models = await self._resources.enter_async_context(opening)
        record = await self._serving(submission_id)
        try:
            return await (await self._models.acquire(record)).reply(conversation)
        except TemporaryError as error:
            if not never_connected(error.__cause__):
                raise
            raise TemporaryError(
                error.code,
                f"This machine cannot connect to {record.server_address}, where modelyard has "
                f"{submission_id} as serving. If modelyard runs elsewhere, set url and key to chat "
                "through its gateway. If it runs here, the service has just ended: try again.",
            ) from error

    async def leaderboard(self) -> list["Row"]:
        from modelyard.arena.leaderboard import ranked, row_of

        return ranked({r.submission_id: row_of(r) async for r in self.records()}.values())

    def votes(self, form: VoteFormat) -> AsyncGenerator[str]:
        from modelyard.services.gateway.vote_export import exported_votes

        return exported_votes(self._state, form)

    async def keys(self) -> Keys:
        return await Keys.open(self._state.link)

    async def comparisons(self) -> Comparisons:
        self._comparisons = self._comparisons or await Comparisons.open(self._state)
        return self._comparisons

    async def artifacts(self) -> StoredArtifacts:
        opening = open_store(self._settings, self._state.installation)
        store = await self._resources.enter_async_context(opening)
        return StoredArtifacts(store, self._state.records)

    async def _serving(self, submission_id: str) -> Record:
        record = await self.get(submission_id)
        assert record is not None, "the client has seen it, and records are never deleted"
        if not record.is_serving:
            raise PermanentError("not_deployed", record.why_not_serving)
        return record


@contextlib.asynccontextmanager
async def open_over_nats(settings: Settings) -> AsyncIterator[OverNats]:
    async with open_state(settings, "client") as state, contextlib.AsyncExitStack() as resources:
        yield OverNats(settings, state, resources)
