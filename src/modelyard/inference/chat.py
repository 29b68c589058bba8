"""A deployed model that answers conversations, through its own formatter and parameters."""

import contextlib
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from modelyard.errors import ModelyardError
from modelyard.inference.completions import Completion, CompletionsClient, Reach, Usage
from modelyard.inference.meter import Meter, unmetered
from modelyard.inference.prompts import Prompt, build_prompt
from modelyard.inference.reasoning import Thinking
from modelyard.inference.request import LONG_REPLY_TOKENS, CompletionRequest
from modelyard.inference.samples import Candidate, Delta
from modelyard.inference.steering import Form, SteeredSample
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.inference.tool_syntax import ToolSyntax
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams
from modelyard.schemas.score import Ranking
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

Ranker = Callable[[Conversation, Sequence[str]], Awaitable[Ranking]]
"""Has a reward model weigh the replies to a conversation, or raises a ModelyardError."""

_USUAL_THINKING = "<think>", "</think>"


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

    @property
    def notes(self) -> list[str]:
        """What was left out of the prompt, and why there is no answer."""
        return [*self.prompt.notes, *filter(None, [self.candidates[0].lapse])]


@dataclass(frozen=True)
class Ask:
    """A prompt that is ready, and what its reply is to be."""

    prompt: Prompt
    request: CompletionRequest
    form: Form | None = None
    syntax: ToolSyntax | None = None
    continues: bool = False
    """The reply goes on from the prompt's last word, so it keeps its leading space."""


class ChatModel:
    """The model `name` at `endpoint`, a base URL without `/v1`. `timeout` bounds each request.

    With `whole_turns`, a formatter's replies end where the user's next turn would start.
    """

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
        whole_turns: bool = False,
        meter: Meter = unmetered,
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.formatter = formatter
        self.params = params
        self.ranker = ranker
        self.client = CompletionsClient(
            session, endpoint, name, timeout=timeout, reach=reach, meter=meter
        )
        self._whole_turns = whole_turns

    async def reply(
        self, conversation: Conversation, *, seed: int | None = None, uncached: bool = False
    ) -> Reply:
        """The best of `best_of` samples, by the reward model or else by mean log-probability."""
        ask = await off_loop(lambda: self._ask_for(conversation, seed=seed, uncached=uncached))
        return await self.best(ask, conversation)

    async def stream(
        self, conversation: Conversation, *, seed: int | None = None
    ) -> AsyncGenerator[Delta | Usage]:
        ask = await off_loop(lambda: self._ask_for(conversation, seed=seed))
        async with contextlib.aclosing(self.one(ask)) as events:
            async for event in events:
                yield event

    def ask(
        self,
        prompt: Prompt,
        params: GenerationParams,
        conversation: Conversation,
        *,
        form: Form | None = None,
        syntax: ToolSyntax | None = None,
        continued: str | None = None,
        stop_token_ids: Sequence[int] = (),
        ignore_eos: bool = False,
        **options: Any,
    ) -> Ask:
        """`continued` is the last message, if the reply goes on from it. Blocks."""
        tokenizer, control = self.tokenizer, self.tokenizer.control.ids
        words = dict.fromkeys([*params.stopping_words, *self._next_turn(conversation)])
        ends = tokenizer.eos_ids if self.formatter else tokenizer.turn_ends()
        ends = () if ignore_eos else ends
        # A server leaves control tokens out of the text that it searches, so they go by id. They
        # stay among the words in case the model spells one out, but last: a server takes only four.
        ids = [*ends, *(control[word] for word in words if word in control), *stop_token_ids]
        changes = {"stopping_words": sorted(words, key=control.__contains__)}
        known = tokenizer.thinking()
        # A model may have been taught to think in plain text. To look costs nothing, unless the
        # server could otherwise be given stop words or a grammar.
        marks = known or (None if words or form else _USUAL_THINKING)
        request = CompletionRequest(
            prompt.token_ids,
            params.model_copy(update=changes),
            list(dict.fromkeys(ids)),
            ignore_eos=ignore_eos,
            thinking=Thinking.after(prompt.text, *marks, continued or "") if marks else None,
            special_tokens=tokenizer.special_tokens if known or syntax else None,
            open_ended=params.max_output_tokens > LONG_REPLY_TOKENS,
            **options,
        )
        return Ask(prompt, request, form, syntax, continues=continued is not None)

    async def best(self, ask: Ask, conversation: Conversation) -> Reply:
        """A reward model reads the `conversation`."""
        completion = await (self._steered(ask) if ask.form else self.client.complete(ask.request))
        candidates = [replace(c, text=_trimmed(c.text, ask)) for c in completion.candidates]
        candidates.sort(key=_merit, reverse=True)
        scored = any(each.mean_logprob is not None for each in candidates)
        reply = Reply(ask.prompt, candidates, "logprob" if scored else "order", completion.usage)
        if self.ranker is None or len(candidates) == 1 or not reply.text or ask.syntax:
            return reply
        return await _reranked(reply, conversation, self.ranker)

    async def one(self, ask: Ask) -> AsyncGenerator[Delta | Usage]:
        """One sample as it comes, since the best of several is known only at their end."""
        text, shown = "", 0
        async with contextlib.aclosing(self._sample(ask)) as events:
            async for event in events:
                if isinstance(event, Usage):
                    yield event
                    continue
                text += event.text
                shown += len(more := _trimmed(text, ask)[shown:])
                if (delta := replace(event, text=more)).is_news or delta.scores:
                    yield delta

    def _ask_for(self, conversation: Conversation, **options: Any) -> Ask:
        prompt = build_prompt(conversation, self.formatter, self.params, self.tokenizer)
        return self.ask(prompt, self.params, conversation, **options)

    def _next_turn(self, conversation: Conversation) -> list[str]:
        if self.formatter is None or not self._whole_turns:
            return []
        between = self.formatter.between_turns(conversation.bot_name, conversation.user_name)
        tokens = [token for token in self.tokenizer.control.ids if token in between]
        return sorted(tokens, key=between.index)[:1] or [between.rstrip(" ")] * bool(between)

    def _sample(self, ask: Ask, number: int = 0) -> AsyncGenerator[Delta | Usage]:
        seed = ask.request.seed
        request = replace(
            ask.request,
            params=ask.request.params.model_copy(update={"best_of": 1}),
            seed=None if seed is None else seed ^ number,
        )
        if ask.form is None:
            return self.client.stream(request)
        return SteeredSample(self.client, self.tokenizer, request, ask.form, ask.syntax).events()

    async def _steered(self, ask: Ask) -> Completion:
        samples = (self._sample(ask, number) for number in range(ask.request.samples))
        each = await together(Completion.of(sample, ask.request) for sample in samples)
        written = sum(one.usage.completion_tokens for one in each if one.usage)
        usage = Usage(prompt_tokens=len(ask.prompt.token_ids), completion_tokens=written)
        return Completion([one.candidates[0] for one in each], usage)


def _trimmed(text: str, ask: Ask) -> str:
    return text.rstrip() if ask.continues else text.strip()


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
    return bool(candidate.text or candidate.calls), -math.inf if logprob is None else logprob
