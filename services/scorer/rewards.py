"""Ranks the samples of a reply by a submission's reward model. A few models stay loaded."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import structlog

from modelyard.errors import ModelyardError, PermanentError
from modelyard.schemas.prompting import Conversation, Formatter
from modelyard.schemas.record import Record
from modelyard.schemas.score import Ranking
from modelyard.schemas.source import is_folder
from modelyard.services.scorer.loading import load_reward_model
from modelyard.settings import Settings
from modelyard.system.tasks import stop
from modelyard.system.threads import off_loop

if TYPE_CHECKING:
    from modelyard.services.scorer.reward_model import RewardModel

log = structlog.get_logger()

_FAILURE_KEPT_SECONDS = 60
_LOADS_AT_ONCE = 2  # so that one long download does not hold up every other model


@dataclass(frozen=True)
class Source:
    repo: str
    trusted: bool
    """Part of the key: what the operator's token fetched is not for others to name."""


@dataclass(frozen=True)
class _Loaded:
    model: "RewardModel"
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)


class Rewards:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loaded: OrderedDict[Source, _Loaded] = OrderedDict()
        self._loading: dict[Source, asyncio.Task[_Loaded | ModelyardError]] = {}
        self._failed: dict[Source, tuple[float, ModelyardError]] = {}
        self._load_slots = asyncio.Semaphore(_LOADS_AT_ONCE)

    async def aclose(self) -> None:
        await stop(self._loading.values())

    def applies_to(self, record: Record) -> bool:
        return bool(record.reward_repo or self._settings.default_reward_repo)

    def is_loaded(self, record: Record) -> bool:
        return self._source(record) in self._loaded

    async def rank(
        self, record: Record, conversation: Conversation, replies: Sequence[str]
    ) -> Ranking:
        """Waits for the model to load. If this is cancelled, the load goes on."""
        source = self._source(record)
        try:
            return await self.rank_by(source, conversation, replies, self._formatter(record))
        except ModelyardError as error:
            cure = (
                "Resubmit with a public sequence classifier as reward_repo."
                if record.reward_repo
                else "The operator must check default_reward_repo."
            )
            # The operator's own may be private, and the scorer's log says what is wrong with it.
            cause = f"{source.repo} cannot be used: {error.message.rstrip('.')}"
            raise type(error)(
                "bad_reward_model",
                f"The reward model {cause if record.reward_repo else 'cannot be used'}. "
                + (cure if isinstance(error, PermanentError) else "It will be tried again."),
            ) from error

    async def rank_by(
        self,
        source: Source,
        conversation: Conversation,
        replies: Sequence[str],
        formatter: Formatter | None = None,
    ) -> Ranking:
        """An error's message is only the cause."""
        loaded, halt = await self._model(source), threading.Event()
        async with loaded.busy:
            return await off_loop(
                lambda: loaded.model.rank(conversation, formatter, replies, halt), halt
            )

    def _source(self, record: Record) -> Source:
        if record.reward_repo:
            return Source(record.reward_repo, record.is_internal_developer)
        if not self._settings.default_reward_repo:
            raise PermanentError("no_reward", "The scorer has no default reward model.")
        return Source(self._settings.default_reward_repo, trusted=True)

    def _formatter(self, record: Record) -> Formatter | None:
        usual = None if record.reward_repo else self._settings.default_reward_formatter
        return record.submission.reward_formatter or usual

    async def _model(self, source: Source) -> _Loaded:
        if source in self._loaded:
            self._loaded.move_to_end(source)
            return self._loaded[source]
        recent = time.monotonic() - _FAILURE_KEPT_SECONDS
        self._failed = {
            key: failure for key, failure in self._failed.items() if failure[0] > recent
        }
        if source not in self._failed and source not in self._loading:
            self._loading[source] = asyncio.create_task(self._load(source))
        if source in self._failed:
            result: _Loaded | ModelyardError = self._failed[source][1]
        else:
            result = await asyncio.shield(self._loading[source])
        if isinstance(result, ModelyardError):
            raise type(result)(result.code, result.message)
        return result

    async def _load(self, source: Source) -> _Loaded | ModelyardError:
        """Returns its error, since everyone who waited for it may have left."""
        settings = self._settings
        try:
            if source.repo != settings.default_reward_repo and is_folder(source.repo):
                _check_folders_are_allowed(settings)
            async with self._load_slots:
                model = await load_reward_model(source.repo, settings, trusted=source.trusted)
        except Exception as error:
            log.warning("A reward model cannot be loaded.", repo=source.repo, exc_info=True)
            failure = (
                type(error)(error.code, error.message)  # its traceback would keep the weights
                if isinstance(error, ModelyardError)
                else PermanentError("unusable_model", f"{type(error).__name__}: {error}"[:400])
            )
            self._failed[source] = time.monotonic(), failure
            return failure
        finally:
            del self._loading[source]
        loaded = self._loaded[source] = _Loaded(model)
        if len(self._loaded) > settings.reward_models_kept:
            self._loaded.popitem(last=False)
        return loaded


def _check_folders_are_allowed(settings: Settings) -> None:
    if not settings.allow_folders:
        raise PermanentError("unusable_model", "this installation takes no folders")
