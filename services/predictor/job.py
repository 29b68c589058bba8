"""One prompt's samples: what they may say, what they have said, and when they end."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from modelyard.services.predictor.adapters import Adapter
from modelyard.services.predictor.echo import Echo
from modelyard.services.predictor.grammar import Grammar
from modelyard.services.predictor.protocol import (
    CompletionRequest,
    Logprobs,
    RequestError,
    TokenChunk,
)
from modelyard.services.predictor.sampling import Sampling, penalize
from modelyard.services.predictor.scores import describe, score
from modelyard.services.predictor.text import Detokenizer, StopStrings, Vocabulary


@dataclass
class Sample:
    number: int
    generator: torch.Generator
    detokenizer: Detokenizer
    stops: StopStrings
    grammar: Grammar | None = None
    tokens: list[int] = field(default_factory=list)
    last_logprobs: Logprobs | None = None


class Job:
    """`samples` holds the unfinished samples of this turn, of which there are at most `n`.

    `deliver` is called on the engine's thread. It is given nothing after a `failure`.
    """

    def __init__(
        self,
        request: CompletionRequest,
        prompt: list[int],
        max_tokens: int,
        *,
        first_index: int,
        vocabulary: Vocabulary,
        device: torch.device,
        deliver: Callable[[list[TokenChunk]], None],
        at_once: int | None = None,
        adapter: Adapter | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        self.prompt, self.n, self.max_tokens = prompt, at_once or request.n, max_tokens
        self.sampling = Sampling(request.temperature, request.top_k, request.top_p, request.min_p)
        self.adapter, self.is_kept = adapter, request.cache_prompt
        given = request.prompts[first_index // request.n]
        self.echo = Echo(request, prompt, given if isinstance(given, str) else None, vocabulary)
        self.reused = 0
        self.cancelled = False
        self.failure: RequestError | None = None
        self._request, self._first_index, self._deliver = request, first_index, deliver
        self._unsent: list[TokenChunk] = []

        # A special token is usually left out of the text, so as a stop string it goes by its id.
        self._stop_reasons: dict[int, str | int | None] = {
            **dict.fromkeys(() if request.ignore_eos else vocabulary.eos_ids),
            **{token: token for token in request.stop_token_ids},
            **{
                vocabulary.special[stop.strip()]: stop
                for stop in request.stop
                if stop.strip() in vocabulary.special
            },
        }
        seeds = random.Random(None if request.seed is None else str(request.seed))
        self._later = [
            Sample(
                number,
                torch.Generator(device).manual_seed(seeds.getrandbits(63)),
                Detokenizer(vocabulary, prompt, request.skip_special_tokens),
                StopStrings(request.stop),
                grammar.copy() if grammar else None,
            )
            for number in range(request.n)
        ]
        self.samples: list[Sample] = []
        self.turns = 0
        self.next_turn()

    @property
    def said(self) -> list[int]:
        """The tokens of one of this turn's samples, which all have as many."""
        return self.samples[0].tokens

    def next_turn(self) -> bool:
        """Take up the samples for which there was no memory so far, if there are any.

        One that has begun goes alone, since its tokens are read again as a part of the prompt.
        """
        count = 1 if self._later and self._later[0].tokens else self.n
        self.samples, self._later = self._later[:count], self._later[count:]
        self.turns += 1
        return bool(self.samples)

    def postpone(self, *, keep: int) -> None:
        """Leave all samples but the first few for later turns."""
        self.samples, self._later = self.samples[:keep], self.samples[keep:] + self._later

    def adjust(self, logits: Tensor) -> Tensor:
        """Return the logits, a row a sample, after the bias, the penalties and the masks."""
        request, logits = self._request, logits.clone()
        if request.logit_bias:
            bias = logits.new_tensor(list(request.logit_bias.values()))
            logits[:, list(request.logit_bias)] += bias
        penalize(
            logits,
            self.prompt,
            [sample.tokens for sample in self.samples],
            repetition=request.repetition_penalty,
            frequency=request.frequency_penalty,
            presence=request.presence_penalty,
        )
        is_early = len(self.said) < request.min_tokens
        if grammars := [sample.grammar for sample in self.samples if sample.grammar]:
            masks = [self._allowed(grammar, logits.shape[1], is_early) for grammar in grammars]
            logits.masked_fill_(~torch.stack(masks).to(logits.device), -math.inf)
        elif is_early:
            logits[:, [t for t in self._stop_reasons if t < logits.shape[1]]] = -math.inf
        return logits

    def advance(self, tokens: list[int], logits: Tensor) -> None:
        """Give each sample its token, which was drawn from these raw `logits`."""
        best = self._request.logprobs
        scores = [{} for _ in tokens] if best is None else score(tokens, logits, best)
        self._send([self._extend(*each) for each in zip(self.samples, tokens, scores, strict=True)])

    def end_with_the_prompt(self) -> None:
        self.samples, self._later = self.samples + self._later, []
        indexes = (self._first_index + sample.number for sample in self.samples)
        self._send(
            [TokenChunk(i, None, "", None, "length", None, self.echo.opening) for i in indexes]
        )

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """A grammar can prove too complex in mid-reply, which must not end the engine."""
        try:
            yield
        except RequestError as error:
            self.failure, self.cancelled = error, True
            self._deliver([])

    def _allowed(self, grammar: Grammar, width: int, is_early: bool) -> Tensor:
        """A grammar that has nothing more to say ends, even before `min_tokens`."""
        mask = grammar.allowed(() if is_early else self._stop_reasons)[:width]
        return mask if not is_early or mask.any() else grammar.allowed(self._stop_reasons)[:width]

    def _send(self, deltas: list[TokenChunk]) -> None:
        self.samples = [s for s, d in zip(self.samples, deltas, strict=True) if not d.finish_reason]
        self._unsent += deltas
        # Waking the event loop takes the interpreter from the engine, so do it only when needed.
        if self._request.stream or not self.samples:
            unsent, self._unsent = self._unsent, []
            self._deliver(unsent)

    def _extend(self, sample: Sample, token: int, scores: dict[int, float]) -> TokenChunk:
        opening = None if sample.tokens else self.echo.opening
        if scores:
            before = opening.logprobs[-1] if opening and opening.logprobs else sample.last_logprobs
            speller = None if self._request.return_tokens_as_token_ids else sample.detokenizer
            sample.last_logprobs = describe(token, scores, speller, before)
        sample.tokens.append(token)
        is_stop, is_whole = token in self._stop_reasons, False
        is_last = is_stop or len(sample.tokens) >= self.max_tokens
        if sample.grammar and not is_stop:
            sample.grammar.add(token)
            # As in vLLM, a stop token follows the text, if there is one and there is room for it.
            is_whole = sample.grammar.is_complete and (is_last or not self._stop_reasons)

        piece = "" if is_stop else sample.detokenizer.add(token)
        if is_last or is_whole:
            piece += sample.detokenizer.flush()
        text = sample.stops.add(piece, armed=len(sample.tokens) > self._request.min_tokens)

        has_stopped = is_stop or is_whole or sample.stops.matched
        finish: Literal["stop", "length"] | None = None
        if is_last or has_stopped:
            finish = "stop" if has_stopped else "length"
            text += sample.stops.flush()
        reason = sample.stops.matched or self._stop_reasons.get(token)
        index = self._first_index + sample.number
        return TokenChunk(index, token, text, sample.last_logprobs, finish, reason, opening)
