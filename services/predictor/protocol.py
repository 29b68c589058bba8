"""The request, the pieces of a reply and the errors of /v1/completions, as vLLM has them."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

TokenId = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class RequestError(Exception):
    """A refusal, with its HTTP status and the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class CompletionRequest(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    prompts: list[str | list[int]] = Field(alias="prompt", max_length=256)
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(16, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, gt=0)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=1024)
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    return_token_ids: bool = False
    cache_prompt: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    suffix: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise RequestError(400, f"The body is not JSON: {error}.") from error
        if not isinstance(fields, dict):
            raise RequestError(400, "The body must be a JSON object.")
        # Null means the default, except that a null max_tokens means the rest of the context.
        given = {k: v for k, v in fields.items() if v is not None or k == "max_tokens"}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = {
                str(fault["loc"][0]): fault["msg"].removeprefix("Value error, ")
                for fault in error.errors()
            }
            message = " ".join(f"{name}: {fault}." for name, fault in faults.items())
            raise RequestError(400, message, next(iter(faults))) from error

    @field_validator("prompts", mode="before")
    @classmethod
    def _list_prompts(cls, value: Any) -> Any:
        def is_ids(item: Any) -> bool:
            return isinstance(item, list) and all(type(token) is int for token in item)

        if isinstance(value, str) or is_ids(value):
            return [value]
        if isinstance(value, list) and (
            all(isinstance(item, str) for item in value) or all(map(is_ids, value))
        ):
            return value
        raise ValueError("Give a string, a list of token ids, or a list of either")

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("echo", "suffix")
    @classmethod
    def _refuse(cls, value: Any) -> Any:
        """Ignoring these would give a reply that the caller misreads."""
        if value:
            raise ValueError("This server does not support it, so leave it out")
        return value


@dataclass(frozen=True)
class Logprobs:
    """A token's text and raw log-probability, and those of the likeliest tokens."""

    token: str
    logprob: float
    top: dict[str, float]
    offset: int


@dataclass(frozen=True)
class TokenChunk:
    """One more token of one choice, with the text that has become safe to show."""

    index: int
    token_id: int
    text: str
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | int | None


def render_choice(deltas: Sequence[TokenChunk], request: CompletionRequest) -> dict[str, Any]:
    """Join consecutive deltas of one choice: all of them for a reply, one for a stream's event."""
    scores = [delta.logprobs for delta in deltas if delta.logprobs]
    logprobs = {
        "tokens": [score.token for score in scores],
        "token_logprobs": [score.logprob for score in scores],
        "top_logprobs": [score.top for score in scores],
        "text_offset": [score.offset for score in scores],
    }
    return {
        "index": deltas[-1].index,
        "text": "".join(delta.text for delta in deltas),
        "logprobs": logprobs if scores else None,
        "finish_reason": deltas[-1].finish_reason,
        "stop_reason": deltas[-1].stop_reason,
        "token_ids": [delta.token_id for delta in deltas] if request.return_token_ids else None,
    }
