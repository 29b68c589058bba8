"""A client for OpenAI's `/v1/completions`, as vLLM and the predictor serve it."""

import contextlib
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, NamedTuple, Self

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from pydantic import BaseModel, ValidationError

from modelyard.errors import ModelyardError, PermanentError, TemporaryError
from modelyard.inference.meter import Meter, Reading, unmetered
from modelyard.inference.request import CompletionRequest
from modelyard.inference.samples import Candidate as Candidate
from modelyard.inference.samples import Choice, SampleReader
from modelyard.inference.samples import Delta as Delta
from modelyard.system.connections import Tries
from modelyard.system.connections import open_session as open_session

UNREACHABLE = "service_unreachable"
"""The code of the TemporaryError for a connection that was refused or dropped."""

_HEALTH_SECONDS = 10
_LONGEST_ECHO = 2**27  # a stream has the scores of the whole prompt on one line


class Target(NamedTuple):
    address: str
    model: str


Reach = Callable[[], contextlib.AbstractAsyncContextManager[Target]]
"""Says where to send one request, and holds that place for it."""


class Usage(BaseModel, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    """Over all samples, each up to and with the token that ended it."""


@dataclass(frozen=True)
class Completion:
    candidates: list[Candidate]
    usage: Usage | None

    @classmethod
    async def of(cls, events: AsyncGenerator[Delta | Usage], request: CompletionRequest) -> Self:
        deltas, usage = defaultdict(list), None
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, Usage):
                    usage = event
                else:
                    deltas[event.index].append(event)
        return cls([Candidate.of(deltas[index], request) for index in sorted(deltas)], usage)


class _Call(NamedTuple):
    """One call of the client's, over all its tries."""

    target: Target
    tries: Tries
    reading: Reading


class _NoAnswerError(TemporaryError):
    """`failure` is the error of the connection, or the status."""

    def __init__(self, code: str, message: str, failure: BaseException | int | None = None) -> None:
        super().__init__(code, message)
        self.failure = failure


class _Answer(BaseModel):
    choices: list[Choice]
    usage: Usage | None = None


class CompletionsClient:
    """Asks the model `name` at `endpoint`, a base URL without `/v1`.

    `timeout` bounds a whole request in seconds, a stream too. `reach`, if given, says for each
    request where the model is. Only with `retries` is a request that lost its server sent again.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        endpoint: str,
        name: str,
        *,
        timeout: float,
        reach: Reach | None = None,
        meter: Meter = unmetered,
    ) -> None:
        self.retries = False
        self._meter = meter
        self._session = session
        self._endpoint = endpoint.rstrip("/")
        self._name = name
        self._timeout = timeout
        self._reach = reach or (lambda: contextlib.nullcontext(Target(self._endpoint, name)))

    async def complete(self, request: CompletionRequest) -> Completion:
        with self._meter() as reading:
            async with self._reach() as target:
                tries = Tries(several=self.retries)
                while True:
                    try:
                        completion = await self._complete(_Call(target, tries, reading), request)
                        reading.used(completion.usage)
                        return completion
                    except _NoAnswerError as error:
                        if not await tries.again(error.failure):
                            raise

    async def stream(
        self, request: CompletionRequest, *, scored: bool = False
    ) -> AsyncGenerator[Delta | Usage]:
        """Each sample's text as it comes, then the usage. Close the generator to leave early.

        Once every sample has ended, one of them at a stop word that the server does not know,
        the request is dropped, which frees the server.
        """
        with self._meter() as reading:
            async with self._reach() as target:
                call, has_begun = _Call(target, Tries(several=self.retries), reading), False
                while True:
                    try:
                        async with contextlib.aclosing(self._stream(call, request, scored)) as each:
                            async for event in each:
                                has_begun = True
                                yield event
                        return
                    except _NoAnswerError as error:
                        if has_begun or not await call.tries.again(error.failure):
                            raise

    async def _complete(self, call: _Call, request: CompletionRequest) -> Completion:
        if request.stops_on_client or request.open_ended:
            return await Completion.of(self._stream(call, request, scored=True), request)
        async with self._post(call, request, logprobs=_logprobs(request, scored=True)) as response:
            answer = self._parse(await response.read())
        if not answer.choices:
            raise self._garbled("it holds no choices")
        choices = sorted(answer.choices, key=lambda choice: choice.index)
        deltas = (SampleReader(request).read(choice) for choice in choices)
        return Completion([Candidate.of([delta], request) for delta in deltas], answer.usage)

    async def _stream(
        self, call: _Call, request: CompletionRequest, scored: bool
    ) -> AsyncGenerator[Delta | Usage]:
        readers = {index: SampleReader(request) for index in range(request.samples)}
        running, on_server = set(readers), set(readers)
        usage = None
        async with self._post(
            call,
            request,
            stream=True,
            stream_options={"include_usage": True},
            logprobs=_logprobs(request, scored=scored or request.stops_on_client),  # to count them
        ) as response:
            async for answer in self._events(response):
                call.reading.first_token()
                usage = answer.usage or usage
                for choice in answer.choices:
                    if choice.finish_reason is not None:
                        on_server.discard(choice.index)
                    if choice.index in running:
                        yield (delta := readers[choice.index].read(choice))
                        if delta.finish_reason is not None:
                            running.remove(choice.index)
                if on_server and not running:
                    break
        if running:
            raise self._unreachable(call, aiohttp.ClientPayloadError("the stream ended early"))
        if on_server:
            counted = all(reader.token_count for reader in readers.values())
            usage = await self._usage_of_prompt(call, request) if counted else None
        if usage := _usage(request, usage, readers.values()):
            call.reading.used(usage)
            yield usage

    async def _usage_of_prompt(self, call: _Call, request: CompletionRequest) -> Usage | None:
        if not isinstance(request.prompt, str):
            return Usage(prompt_tokens=len(request.prompt), completion_tokens=0)
        # Only the server knows how it splits a text, and it has this one in its prefix cache.
        brief = request.params.model_copy(
            update={"max_output_tokens": 1, "best_of": 1, "stopping_words": []}
        )
        request = replace(request, params=brief, schema=None, more={})
        return (await self._complete(call, request)).usage

    async def is_healthy(self) -> bool:
        timeout = aiohttp.ClientTimeout(total=_HEALTH_SECONDS)
        try:
            async with (
                self._reach() as target,
                self._session.get(
                    f"{target.address}/health", timeout=timeout, allow_redirects=False
                ) as response,
            ):
                return response.status == HTTPStatus.OK
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError):
            return False

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[_Answer]:
        async for line in response.content:
            field, _, data = line.partition(b":")
            if field == b"data" and data.strip() != b"[DONE]":
                yield self._parse(data)

    @contextlib.asynccontextmanager
    async def _post(
        self, call: _Call, request: CompletionRequest, **more: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        body = {field: it for field, it in (request.body() | more).items() if it is not None}
        total, silence = None if request.open_ended else self._timeout, self._timeout
        timeout = aiohttp.ClientTimeout(
            total, connect=silence, sock_connect=call.tries.connect_seconds, sock_read=silence
        )
        try:
            async with self._session.post(
                f"{call.target.address}/v1/completions",
                json={"model": call.target.model, **body},
                timeout=timeout,
                allow_redirects=False,
                read_bufsize=_LONGEST_ECHO if request.echo else None,
            ) as response:
                if response.status != HTTPStatus.OK:
                    raise self._refusal(response.status, await response.read())
                yield response
        except aiohttp.ConnectionTimeoutError as error:
            raise self._unreachable(call, error) from error
        except TimeoutError as error:
            raise TemporaryError(
                "service_timeout",
                f"{self._service} did not finish its answer within {self._timeout:g} s. "
                "Give it less load, or ask for fewer tokens.",
            ) from error
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise PermanentError(
                "bad_endpoint",
                f"{self._endpoint!r} is not a URL. Give one like http://127.0.0.1:8000.",
            ) from error
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise self._unreachable(call, error) from error

    @property
    def _service(self) -> str:
        return f"The inference service of {self._name}"

    def _parse(self, body: bytes) -> _Answer:
        try:
            return _Answer.model_validate_json(body)
        except ValidationError as error:
            # vLLM reports a failure in mid-stream as an event, after its status of 200.
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if json.loads(body)["error"]["code"] == HTTPStatus.BAD_REQUEST:
                    raise self._refusal(HTTPStatus.BAD_REQUEST, body) from error
            raise self._garbled(_server_message(body)) from error

    def _garbled(self, cause: str) -> TemporaryError:
        return TemporaryError(
            "service_error", f"{self._service} gave no completion: {cause}. See its log."
        )

    def _unreachable(self, call: _Call, error: Exception) -> TemporaryError:
        cause = str(error) or type(error).__name__
        return _NoAnswerError(
            UNREACHABLE,
            f"{self._service} cannot be reached at {call.target.address}: {cause}. "
            "Check that it is running.",
            error,
        )

    def _refusal(self, status: int, body: bytes) -> ModelyardError:
        message = f"{self._service} answered {status}: {_server_message(body)}."
        if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
            return TemporaryError("service_busy", message)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return _NoAnswerError("service_error", message, status)
        return PermanentError("request_refused", message)


def _server_message(body: bytes) -> str:
    """Servers say `{"error": {"message": …}}`, a part of that, `{"detail": …}`, or plain text."""
    said: Any = body.decode(errors="replace")
    with contextlib.suppress(ValueError):
        said = json.loads(said)
    for key in ("error", "message", "detail"):
        if isinstance(said, dict):
            said = said.get(key, said)
    return " ".join(str(said).split())[:500].rstrip(".") or "no reason given"


def _logprobs(request: CompletionRequest, *, scored: bool) -> int | None:
    """Some servers take 0 to mean none, so it is sent only where the caller asked for it."""
    return 1 if scored and request.top_logprobs is None else request.top_logprobs


def _usage(
    request: CompletionRequest, told: Usage | None, readers: Iterable[SampleReader]
) -> Usage | None:
    """The usage as it would be from a server that knew every stop word."""
    counts = [reader.token_count for reader in readers]
    if told is None or not request.stops_on_client or not all(counts):
        return told
    return told.model_copy(update={"completion_tokens": sum(counts)})
