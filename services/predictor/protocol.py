"""The requests, the pieces of a reply and the errors, as vLLM has them."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

TokenId = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class RequestError(Exception):
    """A refusal, with its HTTP status and the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class _Fields(BaseModel):
    """`unhonoured` are vLLM's fields that would change the reply, each with its harmless values."""

    model_config = ConfigDict(allow_inf_nan=False)
    unhonoured: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unhonoured(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, harmless in cls.unhonoured.items():
            if fields.get(name) not in (None, *harmless):
                message = f"{name}: This server does not support it, so leave it out."
                raise RequestError(400, message, name)
        # Null means the default, except that a null max_tokens means the rest of the context.
        return {k: v for k, v in fields.items() if v is not None or k == "max_tokens"}


class Request(_Fields):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise RequestError(400, f"The body is not JSON: {error}.") from error
        if not isinstance(fields, dict):
            raise RequestError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            faults = {
                str(fault["loc"][0]): fault["msg"].removeprefix("Value error, ")
                for fault in error.errors()
            }
            message = " ".join(f"{name}: {fault}." for name, fault in faults.items())
            raise RequestError(400, message, next(iter(faults))) from error


class TokenizeRequest(Request):
    unhonoured = {"messages": ()}

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(Request):
    tokens: list[TokenId]


class StreamOptions(_Fields):
    unhonoured = {"continuous_usage_stats": (False,)}

    include_usage: bool | None = False


class StructuredOutputs(_Fields):
    unhonoured = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_additional_properties": (False,),
    }

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = Field(None, min_length=1)
    disable_any_whitespace: bool = False

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = (self.json_schema, self.json_object, self.regex, self.choice, self.grammar)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("Give exactly one of json, json_object, regex, choice and grammar")
        return self


class CompletionRequest(Request):
    unhonoured = {
        "suffix": ("",),
        "thinking_token_budget": (-1,),
        **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], (False,)),
        **dict.fromkeys(["watermarking", "return_weight_versions"], (False,)),
        **dict.fromkeys(["bad_words", "logprob_token_ids", "prompt_embeds"], ([],)),
        **dict.fromkeys(["vllm_xargs", "kv_transfer_params", "ec_transfer_params"], ({},)),
        **dict.fromkeys(["allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"], ()),
        **dict.fromkeys(["repetition_detection", "guided_json", "guided_regex"], ()),
        **dict.fromkeys(["guided_choice", "guided_grammar"], ()),
    }

    prompts: list[str | list[int]] = Field(alias="prompt", max_length=256)
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(16, ge=0)
    """`null` is the rest of the context. It may be 0 with `echo`."""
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
    """Unlike in vLLM, a special token fires too."""
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    """Of so many of the likeliest tokens, before any bias, penalty or temperature."""
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_prompt: bool = True
    """Whether the request is kept among the past prefixes."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    score_from: int = Field(0, ge=0)
    """With `echo`, the tokens before this get no log-probability, so they may be cached."""
    structured_outputs: StructuredOutputs | None = None
    """One of `json`, `json_object`, `choice`, `regex` (in Rust's syntax) and `grammar`."""
    response_format: StructuredOutputs | None = None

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

    @field_validator("response_format", mode="before")
    @classmethod
    def _read_format(cls, value: Any) -> Any:
        match value:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return {"json": schema}
        raise ValueError(
            "Give the type text or json_object, or json_schema with json_schema.schema"
        )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise RequestError(400, "max_tokens: It may be 0 only with echo.", "max_tokens")
        if self.structured_outputs and self.response_format:
            message = "response_format: Give either it or structured_outputs."
            raise RequestError(400, message, "response_format")
        return self


@dataclass(frozen=True)
class Logprobs:
    """A token's text and raw log-probability, and those of the likeliest tokens.

    Nothing predicts a prompt's first token, so it has only its text.
    """

    token: str
    logprob: float | None
    top: dict[str, float] | None
    offset: int


@dataclass(frozen=True)
class Opening:
    """A choice's prompt. Its text and log-probabilities are empty unless they are echoed."""

    token_ids: list[int]
    text: str
    logprobs: list[Logprobs]


@dataclass(frozen=True)
class TokenChunk:
    """One more token of one choice, with the text that has become safe to show.

    A choice's first has the `opening`, and under a `max_tokens` of 0 it has no token.
    """

    index: int
    token_id: int | None
    text: str
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | int | None
    opening: Opening | None = None


def render_choice(deltas: Sequence[TokenChunk], request: CompletionRequest) -> dict[str, Any]:
    """Join consecutive deltas of one choice: all of them for a reply, one for a stream's event."""
    opening = deltas[0].opening or Opening([], "", [])
    scores = opening.logprobs + [delta.logprobs for delta in deltas if delta.logprobs]
    logprobs = {
        "tokens": [score.token for score in scores],
        "token_logprobs": [score.logprob for score in scores],
        "top_logprobs": [score.top for score in scores],
        "text_offset": [score.offset for score in scores],
    }
    ids = [delta.token_id for delta in deltas if delta.token_id is not None]
    return {
        "index": deltas[-1].index,
        "text": opening.text + "".join(delta.text for delta in deltas),
        "logprobs": logprobs if scores else None,
        "finish_reason": deltas[-1].finish_reason,
        "stop_reason": deltas[-1].stop_reason,
        "token_ids": ids if request.return_token_ids else None,
        "prompt_token_ids": (opening.token_ids or None) if request.return_token_ids else None,
    }
