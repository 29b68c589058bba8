"""A request for completions, in the terms that vLLM and the predictor both take the same way."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelyard.inference.reasoning import Thinking
from modelyard.schemas.prompting import GenerationParams

LONG_REPLY_TOKENS = 256
"""A request for more may take longer than any one time-out allows."""

SERVER_STOP_STRINGS = 4  # vLLM refuses a request with more
_GREEDY_BELOW = 1e-5  # sent as 0, since vLLM would raise it to 0.01 and sample
_MOST_TOP_K = 2**31 - 1  # beyond every vocabulary. From 2**64 on, vLLM fails with a bare 500.
_MOST_PENALTY = 1e9  # leaves no doubt of the token, and keeps vLLM's float32 scores finite
# Models expect a space after a comma or a colon. Given more room, a small one never stops.
_SPACES = {"item_separator": ", ?", "key_separator": ": ?"}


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
    top_logprobs: int | None = None
    """Keep each token's score, with those of so many of the likeliest."""
    echo: bool = False
    thinking: Thinking | None = None
    special_tokens: re.Pattern[str] | None = None
    """Given where some are markup to look for. The client then leaves them out, not the server."""
    open_ended: bool = False
    """The reply may be long, so the time-out is on the server's silence, and not on the whole."""
    schema: Mapping[str, Any] | None = None
    """A JSON Schema that the engine holds the text to."""
    more: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the body, as vLLM names them."""

    @property
    def samples(self) -> int:
        return 1 if self._is_greedy else self.params.best_of

    @property
    def stops_on_client(self) -> bool:
        """Whether there are stop words that the server is not told."""
        return len(self._server_stops) < len(self.params.stopping_words)

    def body(self) -> dict[str, Any]:
        params = self.params
        penalty = min(max(params.repetition_penalty, 1 / _MOST_PENALTY), _MOST_PENALTY)
        caching = (
            {"cache_prompt": False, "cache_salt": secrets.token_hex()} if self.uncached else {}
        )
        return {
            **caching,
            "prompt": self.prompt if isinstance(self.prompt, str) else list(self.prompt),
            "n": self.samples,
            "max_tokens": params.max_output_tokens,
            "stop": self._server_stops,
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
            "echo": self.echo or None,
            "skip_special_tokens": False if self.special_tokens else None,
            "structured_outputs": self.schema and {"json": _spaced(self.schema)},
            **self.more,
        }

    @property
    def _server_stops(self) -> list[str]:
        """A server would also stop inside the reasoning."""
        return [] if self.thinking else self.params.stopping_words[:SERVER_STOP_STRINGS]

    @property
    def _is_greedy(self) -> bool:
        return self.params.temperature < _GREEDY_BELOW


def _spaced(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {**schema, "x-guidance": {**schema.get("x-guidance", {}), **_SPACES}}
