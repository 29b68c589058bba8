"""One prompt's samples: what they may say, what they have said, and when they end."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from modelyard.services.predictor.adapters import Adapter
from modelyard.services.predictor.protocol import CompletionRequest, Logprobs, TokenChunk
from modelyard.services.predictor.sampling import Sampling, penalize
from modelyard.services.predictor.text import Detokenizer, StopStrings, Vocabulary

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass
class Sample:
    number: int
    generator: torch.Generator
    detokenizer: Detokenizer
    stops: StopStrings
    tokens: list[int] = field(default_factory=list)
    characters: int = 0


class Job:
    """`samples` holds the unfinished samples of this turn, of which there are at most `n`.

    `deliver` is called on the engine's thread.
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
    ) -> None:
        self.prompt, self.n, self.max_tokens = prompt, at_once or request.n, max_tokens
        self.sampling = Sampling(request.temperature, request.top_k, request.top_p, request.min_p)
        self.adapter, self.is_kept = adapter, request.cache_prompt
        self.reused = 0
        self.cancelled = False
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
            )
            for number in range(request.n)
        ]
        self.samples: list[Sample] = []
        self.turns = 0
        self.next_turn()

    def next_turn(self) -> bool:
        """Take up the samples for which there was no memory so far, if there are any."""
        self.samples, self._later = self._later[: self.n], self._later[self.n :]
        self.turns += 1
        return bool(self.samples)

    def adjust(self, logits: Tensor) -> Tensor:
        """Return the logits, a row a sample, after the bias, the penalties and `min_tokens`."""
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
        if len(self.samples[0].tokens) < request.min_tokens:
            logits[:, [t for t in self._stop_reasons if t < logits.shape[1]]] = -math.inf
        return logits

    def advance(self, tokens: list[int], logits: Tensor) -> None:
        """Give each sample its token, which was drawn from these raw `logits`."""
        scores = self._score(tokens, logits)
        deltas = [self._extend(*each) for each in zip(self.samples, tokens, scores, strict=True)]
        self.samples = [s for s, d in zip(self.samples, deltas, strict=True) if not d.finish_reason]
        self._unsent += deltas
        # Waking the event loop takes the interpreter from the engine, so do it only when needed.
        if self._request.stream or not self.samples:
            unsent, self._unsent = self._unsent, []
            self._deliver(unsent)

    def _score(self, tokens: list[int], logits: Tensor) -> list[dict[int, float]]:
        """For each row, the log-probabilities that were asked for, by token id."""
        if self._request.logprobs is None:
            return [{} for _ in tokens]
        logprobs = logits.log_softmax(dim=1)
        ids = torch.tensor(tokens, device=logits.device)[:, None]
        if best := min(self._request.logprobs, logits.shape[1]):
            ids = torch.cat([logprobs.topk(best).indices, ids], dim=1)
        values = logprobs.gather(1, ids).nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)
        rows = zip(ids.tolist(), values.tolist(), strict=True)
        return [dict(zip(*row, strict=True)) for row in rows]

    def _extend(self, sample: Sample, token: int, scores: dict[int, float]) -> TokenChunk:
        logprobs = _describe(sample, token, scores) if scores else None
        sample.tokens.append(token)
        is_stop = token in self._stop_reasons
        is_last = is_stop or len(sample.tokens) >= self.max_tokens

        piece = "" if is_stop else sample.detokenizer.add(token)
        if is_last:
            piece += sample.detokenizer.flush()
        text = sample.stops.add(piece, armed=len(sample.tokens) > self._request.min_tokens)

        finish: Literal["stop", "length"] | None = None
        if is_last or sample.stops.matched:
            finish = "stop" if is_stop or sample.stops.matched else "length"
            text += sample.stops.flush()
        reason = sample.stops.matched or self._stop_reasons.get(token)
        return TokenChunk(self._first_index + sample.number, token, text, logprobs, finish, reason)


def _describe(sample: Sample, token: int, scores: dict[int, float]) -> Logprobs:
    texts = {id_: sample.detokenizer.spell(id_) for id_ in scores}
    top: dict[str, float] = {}
    for id_, score in scores.items():  # best first, since parts of characters are all spelt alike
        top.setdefault(texts[id_], score)
    offset = sample.characters
    sample.characters += len(texts[token])
    return Logprobs(texts[token], scores[token], top, offset)
