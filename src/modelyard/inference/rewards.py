"""Request and reply between a chat and the scorer, which ranks the chat's samples."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal, Self

import structlog
from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link, NoListenerError
from modelyard.bus.tables import Table
from modelyard.errors import ModelyardError, TemporaryError
from modelyard.schemas.prompting import Conversation, Message
from modelyard.schemas.score import Ranking

log = structlog.get_logger()

SUBJECT = "modelyard.rewards"
_DEFAULT_KEPT_SECONDS = 2
_CHARACTERS = 16_384  # more than a reward model reads, and far less than a message may hold


class RewardRequest(BaseModel, frozen=True):
    """Which model ranks is for the submission's record to say, not for whoever asks."""

    format_version: Literal[1] = 1
    submission_id: str
    conversation: Conversation
    replies: list[str] = Field(min_length=1, max_length=16)
    seconds: PositiveFloat
    """How long the chat will wait."""


class _Answer(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    ranking: Ranking | None = None
    refusal: str | None = None


class _Default(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    reward_repo: str | None


_Rank = Callable[[RewardRequest], Coroutine[Any, Any, Ranking]]


class RewardLine:
    def __init__(self, link: Link, defaults: Table[_Default]) -> None:
        self._link = link
        self._defaults = defaults
        self._default: _Default | None = None
        self._read_at = -math.inf

    @classmethod
    async def open(cls, link: Link) -> Self:
        return cls(link, await open_table(link, "rewards", _Default))

    async def default_repo(self) -> str | None:
        """The installation's reward model. A client's own settings need not be the scorer's."""
        if self._link.is_connected and time.monotonic() - self._read_at > _DEFAULT_KEPT_SECONDS:
            with contextlib.suppress(TimeoutError):  # a chat goes on while the bus is away
                async with asyncio.timeout(1):
                    self._default = await self._defaults.get("default")
            self._read_at = time.monotonic()
        return self._default.reward_repo if self._default else None

    async def ask(
        self, submission_id: str, conversation: Conversation, replies: Sequence[str], seconds: float
    ) -> Ranking:
        """Raises TemporaryError if the scorer is down or late, or cannot rank."""
        request = RewardRequest(
            submission_id=submission_id,
            conversation=_ending(conversation),
            replies=[reply[:_CHARACTERS] for reply in replies],
            seconds=seconds,
        )
        body = request.model_dump_json().encode()
        try:
            said = await self._link.request(SUBJECT, body, seconds=seconds)
            answer = _Answer.model_validate_json(said)
        except NoListenerError as error:
            raise TemporaryError("no_reward", "No scorer is running.") from error
        except TimeoutError as error:
            late = f"The scorer did not answer within {seconds:g} s."
            raise TemporaryError("no_reward", late) from error
        except (TemporaryError, ValueError) as error:
            raise TemporaryError("no_reward", f"The scorer cannot be asked: {error}") from error
        if answer.ranking is None:
            raise TemporaryError("no_reward", answer.refusal or "The scorer gave no ranking.")
        return answer.ranking

    @contextlib.asynccontextmanager
    async def answering(self, rank: _Rank, default_repo: str | None) -> AsyncIterator[None]:
        await self._defaults.change("default", lambda _: _Default(reward_repo=default_repo))
        async with self._link.answering(SUBJECT, partial(_answer, rank), group="scorer"):
            yield


async def _answer(rank: _Rank, body: bytes) -> bytes:
    try:
        answer = _Answer(ranking=await rank(RewardRequest.model_validate_json(body)))
    except ValidationError:
        answer = _Answer(refusal="The scorer cannot read the request. Run one version of both.")
    except ModelyardError as error:
        answer = _Answer(refusal=error.message)
    except Exception:
        log.exception("Ranking has a bug.")
        answer = _Answer(refusal="The scorer met an error of its own. Its log has the traceback.")
    return answer.model_dump_json().encode()


def _ending(conversation: Conversation) -> Conversation:
    newest_first = [
        Message(sender=said.sender, message=said.message[-_CHARACTERS:])
        for said in reversed(conversation.chat_history[-256:])
    ]
    sizes = accumulate(len(said.message) for said in newest_first)
    kept = [said for said, size in zip(newest_first, sizes, strict=True) if size <= 2 * _CHARACTERS]
    return conversation.model_copy(
        update={
            "memory": conversation.memory[:_CHARACTERS],
            "prompt": conversation.prompt[:_CHARACTERS],
            "chat_history": kept[::-1],
        }
    )
