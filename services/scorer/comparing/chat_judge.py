"""The judge that is a chat model at an OpenAI-compatible URL."""

import asyncio
import hashlib
import json
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, Self

import aiohttp

from modelyard.errors import TemporaryError
from modelyard.inference.messages import Said
from modelyard.schemas.comparison import JudgeChoice
from modelyard.services.scorer.comparing.judge_server import (
    Answered,
    JudgeServer,
    PassingError,
    bad_judge,
)
from modelyard.services.scorer.comparing.rubric import DEFAULT_RUBRIC, WORDING, Question
from modelyard.services.scorer.comparing.steering import addresses_judge

__all__ = ["ChatJudge", "addresses_judge"]

FIRST_PAUSE = 0.5

_TRIES = {"rate_limited": 8, "errors": 4, "timeouts": 3, "unparsable": 2}
_LONGEST_PAUSE, _LONGEST_WAIT = 30, 120
_FRUITLESS_AT_FIRST, _FRUITLESS_LATER, _UNANSWERED = 6, 30, 3
_MOST_ROOM, _LEAST_ROOM = 64_000, 400
_FIRST_TOKENS, _MOST_TOKENS = 1024, 16_384
_MODELS_SHOWN = 20

# The request's fields that a server may refuse, and the words with which it does.
_OPTIONAL = {
    "response_format": r"(?i)response.format|json.schema|structured output|grammar",
    "temperature": r"(?i)temperature",
    "max_tokens": r"(?i)max.(?:new.)?tokens",
    "max_completion_tokens": r"(?i)max.completion.tokens",
}
_LIMITS = {"max_tokens", "max_completion_tokens"}
_NO_SUCH_MODEL = re.compile(
    r"model.{0,100}(?:not.found|not exist)|(?:invalid|unknown|no such).model|not a valid model",
    re.IGNORECASE,
)


class ChatJudge:
    def __init__(self, server: JudgeServer, rubric: str) -> None:
        self.name = f"the model at {server.host}"
        self.digest = ""
        self.troubles: Counter[str] = Counter()
        self.shortened = 0
        """Verdicts for which the middle of a conversation or a reply had to be left out."""
        self._server, self._rubric = server, rubric
        self._root, self._model = server.roots[0], ""
        self._listed: list[str] = []
        self._refused: set[str] = set()
        self._tokens = _FIRST_TOKENS
        self._paused_until = 0.0
        self._verdicts = self._fruitless = 0

    @classmethod
    async def open(
        cls, session: aiohttp.ClientSession, choice: JudgeChoice, key: str | None, *, timeout: float
    ) -> Self:
        """Asks only for the list of models, which costs nothing."""
        server = JudgeServer(session, choice.name, key, timeout)
        judge = cls(server, choice.rubric or DEFAULT_RUBRIC)
        await judge._find_models()
        if choice.model is None and len(judge._listed) != 1:
            raise bad_judge(
                f"The judge at {server.host} {judge._offers()}. Check its URL, and name the model "
                "with --judge-model."
            )
        judge._model = choice.model or judge._listed[0]
        judge.name = f"{choice.model or server.without_key(judge._model)} at {server.host}"
        identity = [server.address(judge._root), judge._model, judge._rubric, WORDING]
        judge.digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        return judge

    async def prefer(self, messages: Sequence[Said], first: str, second: str) -> float | None:
        """In this order: 1 if the first is better, 0 the second, 0.5 a tie; None for no verdict."""
        met: Counter[str] = Counter()
        while True:
            verdicts = self._verdicts
            try:
                verdict = await self._ask(messages, first, second, met)
            except PassingError as trouble:
                if not await self._bear(trouble, met):
                    self._give_up(trouble)
                    return None
                if self._verdicts > verdicts:  # it serves others, so this call's turn will come
                    met["rate_limited"] = min(met["rate_limited"], 2)
            else:
                self._verdicts, self._fruitless = self._verdicts + 1, 0
                return verdict

    async def _find_models(self) -> None:
        met: Counter[str] = Counter()
        roots = list(self._server.roots)
        while roots:
            try:
                await self._wait_turn()
                body = (await self._server.send(f"{roots[0]}/models")).body
            except PassingError as trouble:
                if not await self._bear(trouble, met):
                    raise self._unreachable(trouble) from None
                continue
            root, models = roots.pop(0), body.get("data") if isinstance(body, dict) else body
            if isinstance(models, list):
                self._root = root
                self._listed = [
                    str(it["id"]) for it in models if isinstance(it, dict) and "id" in it
                ]
                return

    async def _ask(
        self, messages: Sequence[Said], first: str, second: str, met: Counter[str]
    ) -> float:
        """Asks in another way for as long as the server refuses the request itself."""
        room, left_out, suspects = _MOST_ROOM, set[str](), set[str]()
        if met["errors"] == _TRIES["errors"] - 1:
            left_out.add("response_format")  # which crashes some servers
        while True:
            question = Question.about(self._rubric, messages, first, second, room)
            options = self._options(question, left_out | suspects, again=met["unparsable"] > 0)
            body = {"model": self._model, "messages": [{"role": "user", "content": question.text}]}
            await self._wait_turn()
            answered = await self._server.send(f"{self._root}/chat/completions", body | options)
            less = min(room, question.size) // 2
            if answered.status == HTTPStatus.OK:
                self._refused |= suspects
                if answered.is_cut and left_out >= _LIMITS and less >= _LEAST_ROOM:
                    room = less  # the question fitted the context, and left the answer no room
                    continue
                verdict = self._read(question, answered)
                self.shortened += question.size > room
                return verdict
            self._check_address(answered)
            # Some servers count the room for the answer, and take what is left if none is set.
            if answered.is_too_long and not left_out >= _LIMITS:
                left_out |= _LIMITS
            elif answered.is_too_long and less >= _LEAST_ROOM:
                room = less
            elif answered.is_too_long or not options:
                what = f"the status {answered.status} {answered.complaint}"
                raise _RefusedError("errors", what.strip())
            elif named := [it for it in options if re.search(_OPTIONAL[it], answered.complaint)]:
                self._refused.update(named)
            else:
                suspects.update({"response_format"} & options.keys() or _OPTIONAL)

    def _options(self, question: Question, left_out: set[str], again: bool) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        options = {
            "temperature": 0.7 if again else 0,  # at 0 it would give the same answer again
            limit: self._tokens,
            "response_format": question.response_format,
        }
        return {key: it for key, it in options.items() if key not in self._refused | left_out}

    def _read(self, question: Question, answered: Answered) -> float:
        if (text := answered.text) is None:
            what = f"an answer that is no chat completion {answered.complaint}"
            raise PassingError("unparsable", what.strip())
        if answered.is_cut:  # what a judge says half-way through its thoughts is no verdict
            self._tokens = _MOST_TOKENS
            raise PassingError("unparsable", "an answer that did not end")
        if (verdict := question.read(text)) is None:
            shown = self._server.without_key(text)[:100]
            raise PassingError("unparsable", f"an answer with no verdict ({shown!r})")
        return verdict

    def _check_address(self, answered: Answered) -> None:
        status, host = answered.status, self._server.host
        is_missing = status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
        is_unlisted = self._listed and self._model not in self._listed
        if (is_missing and is_unlisted) or _NO_SUCH_MODEL.search(answered.complaint):
            raise bad_judge(
                f"The judge at {host} has no model {self._model}. It {self._offers()}. Correct "
                "--judge-model."
            )
        if is_missing:
            raise bad_judge(
                f"The judge at {host} has no route {self._root}/chat/completions ({status}). "
                "Check its URL."
            )
        if status == HTTPStatus.FORBIDDEN and not self._verdicts:
            raise bad_judge(f"The key may not use {self.name} (403). Check JUDGE_API_KEY.")

    async def _bear(self, trouble: PassingError, met: Counter[str]) -> bool:
        """Counts it, and waits if another try is due."""
        self.troubles[trouble.kind] += 1
        met[trouble.kind] += 1
        if isinstance(trouble, _RefusedError) or met[trouble.kind] >= _TRIES[trouble.kind]:
            return False
        if (trouble.wait or 0) > _LONGEST_WAIT:
            raise TemporaryError(
                "judge_unreachable",
                f"The judge {self.name} asks for a wait of {trouble.wait:,.0f} s. Compare again "
                "after that.",
            )
        pause = min(FIRST_PAUSE * 2 ** (met[trouble.kind] - 1), _LONGEST_PAUSE)
        if trouble.kind == "rate_limited" or trouble.wait is not None:
            until = time.monotonic() + max(trouble.wait or 0, pause)
            self._paused_until = max(self._paused_until, until)
        elif trouble.kind == "errors":
            await asyncio.sleep(pause)
        return True

    async def _wait_turn(self) -> None:
        while (left := self._paused_until - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left + random.uniform(0, FIRST_PAUSE))  # not all at one moment

    def _give_up(self, trouble: PassingError) -> None:
        """One pair may be beyond a sound judge. Many in a row are not."""
        self._fruitless += 1
        if trouble.kind != "unparsable" and not isinstance(trouble, _RefusedError):
            if not self._verdicts or self._fruitless >= _UNANSWERED:
                raise self._unreachable(trouble) from None
        elif self._fruitless >= (_FRUITLESS_LATER if self._verdicts else _FRUITLESS_AT_FIRST):
            raise bad_judge(
                f"The judge {self.name} gave no usable verdict in {self._fruitless} calls in a "
                f"row. The last got {str(trouble).rstrip('.')}. Use a stronger chat model as the "
                "judge, or a rubric that asks for no format of its own."
            ) from None

    def _unreachable(self, trouble: PassingError) -> TemporaryError:
        cures = {
            "rate_limited": "Compare again later, or raise the key's rate limit.",
            "timeouts": "Use a faster judge, or raise request_timeout_seconds.",
        }
        return TemporaryError(
            "judge_unreachable",
            f"The judge at {self._server.host} failed again and again, last with "
            f"{str(trouble).rstrip('.')}. "
            + cures.get(trouble.kind, "Check its URL, and that it is running."),
        )

    def _offers(self) -> str:
        if not self._listed:
            return f"lists no models at {self._root}/models"
        more = len(self._listed) - _MODELS_SHOWN
        names = ", ".join(map(self._server.without_key, self._listed[:_MODELS_SHOWN]))
        return f"lists {names}" + (f" and {more:,} more" if more > 0 else "")


class _RefusedError(PassingError):
    """The server will not judge this pair, as with a content filter. It may judge others."""
