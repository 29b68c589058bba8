"""A deployed model that answers conversations, through its own formatter and parameters."""

import contextlib
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import aiohttp

from modelyard.errors import ModelyardError
from modelyard.inference.completions import Candidate, CompletionsClient, Delta, Reach, Usage
from modelyard.inference.prompts import Prompt, build_prompt
from modelyard.inference.request import CompletionRequest
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams
from modelyard.schemas.score import Ranking
from modelyard.system.threads import off_loop

Ranker = Callable[[Conversation, Sequence[str]], Awaitable[Ranking]]
"""Has a reward model weigh the replies to a conversation, or raises a ModelyardError."""


@dataclass(frozen=True)
class Reply:
    prompt: Prompt
    candidates: list[Candidate]
    """Best first, each without white space at its ends."""
    ranked_by: str
    """`reward`, `logprob`, or `order` if the server gave no log-probabilities."""
    usage: Usage | None
    reward_input: str | None = None
    """What the reward model read for the chosen reply, if one ranked the candidates."""
    ranking_note: str | None = None
    """Why the reward model did not rank them, if one should have."""

    @property
    def text(self) -> str:
        return self.candidates[0].text


class ChatModel:
    """The model `name` at `endpoint`, a base URL without `/v1`. `timeout` bounds each request."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        endpoint: str,
        name: str,
        tokenizer: ChatTokenizer,
        formatter: Formatter | None,
        params: GenerationParams,
        *,
        timeout: float,
        ranker: Ranker | None = None,
        reach: Reach | None = None,
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.formatter = formatter
        self.params = params
        self.ranker = ranker
        self.client = CompletionsClient(session, endpoint, name, timeout=timeout, reach=reach)

    async def reply(
        self, conversation: Conversation, *, seed: int | None = None, uncached: bool = False
    ) -> Reply:
        """The best of `best_of` samples, by the reward model or else by mean log-probability."""
        prompt = await self._prompt(conversation)
        request = self._request(prompt, self.params.best_of, seed)
        completion = await self.client.complete(replace(request, uncached=uncached))
        candidates = [replace(each, text=each.text.strip()) for each in completion.candidates]
        candidates.sort(key=_merit, reverse=True)
        scored = any(each.mean_logprob is not None for each in candidates)
        reply = Reply(prompt, candidates, "logprob" if scored else "order", completion.usage)
        if self.ranker is None or len(candidates) == 1 or not reply.text:
            return reply
        return await _reranked(reply, conversation, self.ranker)

    async def stream(
        self, conversation: Conversation, *, seed: int | None = None
    ) -> AsyncGenerator[Delta | Usage]:
        """One sample as it comes, since the best of several is known only at their end."""
        request = self._request(await self._prompt(conversation), 1, seed)
        text, shown = "", 0
        async with contextlib.aclosing(self.client.stream(request)) as events:
            async for event in events:
                if isinstance(event, Usage):
                    yield event
                    continue
                text += event.text
                if (more := text.strip()[shown:]) or event.finish_reason:
                    shown += len(more)
                    yield replace(event, text=more)

    async def _prompt(self, conversation: Conversation) -> Prompt:
        return await off_loop(
            lambda: build_prompt(conversation, self.formatter, self.params, self.tokenizer)
        )

    def _request(self, prompt: Prompt, samples: int, seed: int | None) -> CompletionRequest:
        control = self.tokenizer.control.ids
        # A server leaves control tokens out of the text that it searches, so they go by id. They
        # stay among the words in case the model spells one out, but last: a server takes only four.
        words = sorted(dict.fromkeys(self.params.stopping_words), key=control.__contains__)
        ids = [*self.tokenizer.eos_ids, *(control[word] for word in words if word in control)]
        params = self.params.model_copy(update={"stopping_words": words, "best_of": samples})
        return CompletionRequest(prompt.token_ids, params, list(dict.fromkeys(ids)), seed)


async def _reranked(reply: Reply, conversation: Conversation, ranker: Ranker) -> Reply:
    texts = list(dict.fromkeys(each.text for each in reply.candidates if each.text))
    try:
        ranking = await ranker(conversation, texts)
    except ModelyardError as error:
        note = f"Ranked by log-probability, not by the reward model. {error.message}"
        return replace(reply, ranking_note=note)
    rewards = dict(zip(texts, ranking.rewards, strict=True))
    candidates = sorted(reply.candidates, key=lambda each: -rewards.get(each.text, -math.inf))
    return Reply(reply.prompt, candidates, "reward", reply.usage, ranking.best_input)


def _merit(candidate: Candidate) -> tuple[bool, float]:
    logprob = candidate.mean_logprob
    return bool(candidate.text), -math.inf if logprob is None else logprob
