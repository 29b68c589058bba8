"""A request for completions, in the terms that vLLM and the predictor both take the same way."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from modelyard.schemas.prompting import GenerationParams

_SERVER_STOP_STRINGS = 4  # vLLM refuses a request with more
_GREEDY_BELOW = 1e-5  # sent as 0, since vLLM would raise it to 0.01 and sample
_MOST_TOP_K = 2**31 - 1  # beyond every vocabulary. From 2**64 on, vLLM fails with a bare 500.
_MOST_PENALTY = 1e9  # leaves no doubt of the token, and keeps vLLM's float32 scores finite


@dataclass(frozen=True)
class CompletionRequest:
    """`params.best_of` samples are asked for, or one if decoding is greedy."""

    prompt: Sequence[int] | str
    params: GenerationParams
    stop_token_ids: Sequence[int] = ()
    seed: int | None = None
    ignore_eos: bool = False
    uncached: bool = False
    """The predictor does not keep the prompt, and vLLM does not recognize it."""

    @property
    def samples(self) -> int:
        return 1 if self._is_greedy else self.params.best_of

    @property
    def stops_on_client(self) -> bool:
        """Whether there are more stop words than the server is told."""
        return len(self.params.stopping_words) > _SERVER_STOP_STRINGS

    def body(self) -> dict[str, Any]:
        params = self.params
        penalty = min(max(params.repetition_penalty, 1 / _MOST_PENALTY), _MOST_PENALTY)
        caching = (
            {"cache_prompt": False, "cache_salt": secrets.token_hex()} if self.uncached else {}
        )
        return caching | {
            "prompt": self.prompt if isinstance(self.prompt, str) else list(self.prompt),
            "n": self.samples,
            "max_tokens": params.max_output_tokens,
            "stop": params.stopping_words[:_SERVER_STOP_STRINGS],
            "stop_token_ids": list(self.stop_token_ids),
            "seed": self.seed,
            "ignore_eos": self.ignore_eos,
            "temperature": 0 if self._is_greedy else params.temperature,
            "top_k": min(params.top_k, _MOST_TOP_K),
            "top_p": params.top_p,
            "min_p": params.min_p,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "repetition_penalty": penalty,
        }

    @property
    def _is_greedy(self) -> bool:
        return self.params.temperature < _GREEDY_BELOW
