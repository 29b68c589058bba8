"""The requests of a profile: all of one size, in the form that the server turns out to take."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from modelyard.errors import ModelyardError, PermanentError
from modelyard.inference.completions import CompletionsClient, Usage
from modelyard.inference.request import CompletionRequest
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.profile import Profile
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.checker.levels import Answer
from modelyard.services.checker.synthetic_prompts import text_prompts, token_prompts
from modelyard.system.threads import off_loop

# Enough for the time to first token. If hundreds streamed, the profiler would measure itself.
_STREAMING_CLIENTS = 4


@dataclass
class Workload:
    client: CompletionsClient
    params: GenerationParams
    prompts: Iterator[Sequence[int] | str]
    streams: bool = True
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    async def warmed_up(
        cls, client: CompletionsClient, params: GenerationParams, tokenizer: ChatTokenizer | None
    ) -> Self:
        """Token ids where there is a tokenizer and the server takes them, and otherwise text."""
        params = params.model_copy(update={"stopping_words": []})
        if tokenizer is not None:
            vocabulary = await off_loop(tokenizer.ordinary_ids)
            with contextlib.suppress(PermanentError):  # if text is refused too, that says why
                prompts = token_prompts(vocabulary, params.max_input_tokens)
                return await cls(client, params, prompts)._tried()

        async def count(text: str) -> int | None:
            brief = params.model_copy(update={"max_output_tokens": 1, "best_of": 1})
            usage = (await client.complete(CompletionRequest(text, brief))).usage
            return usage.prompt_tokens if usage else None

        texts = await text_prompts(count, params.max_input_tokens)
        return await cls(client, params, texts)._tried()

    async def send(self, client_number: int) -> Answer:
        request = self._request()
        if not self.streams or client_number >= _STREAMING_CLIENTS:
            return self._answer(request, (await self.client.complete(request)).usage)
        clock = asyncio.get_running_loop().time
        started, first_token, usage = clock(), None, None
        async with contextlib.aclosing(self.client.stream(request)) as events:
            async for event in events:
                if isinstance(event, Usage):
                    usage = event
                elif first_token is None:
                    first_token = clock() - started
        return self._answer(request, usage, first_token)

    def described(self, profile: Profile) -> Profile:
        return profile.model_copy(
            update={
                "input_tokens": self.params.max_input_tokens,
                "output_tokens": self.params.max_output_tokens,
                "best_of": CompletionRequest("", self.params).samples,
                "notes": [*profile.notes, *self.notes.values()],
            }
        )

    async def _tried(self) -> Self:
        try:
            await self.send(0)
        except ModelyardError as error:
            if error.code == "service_timeout":
                raise
            self.streams = False
            await self.send(0)
            self.streams = await self._streams_after_all()
        return self

    async def _streams_after_all(self) -> bool:
        """The first failure may have been chance, or a cold start."""
        try:
            await Workload(self.client, self.params, self.prompts).send(0)
        except ModelyardError:
            self.notes["stream"] = "The server does not stream, so its first token was not timed."
            return False
        return True

    def _request(self) -> CompletionRequest:
        return CompletionRequest(next(self.prompts), self.params, ignore_eos=True)

    def _answer(
        self, request: CompletionRequest, usage: Usage | None, first_token: float | None = None
    ) -> Answer:
        if usage is None:
            self.notes["usage"] = "The server does not count tokens, so lengths are unchecked."
            return Answer(first_token)
        asked = self.params.max_input_tokens, request.samples * self.params.max_output_tokens
        if (usage.prompt_tokens, usage.completion_tokens) != asked:
            self.notes["lengths"] = (
                f"The lengths were not exact: the server counted {usage.prompt_tokens} tokens in "
                f"and {usage.completion_tokens} out, where {asked[0]} and {asked[1]} were meant."
            )
        return Answer(first_token, usage.completion_tokens)
