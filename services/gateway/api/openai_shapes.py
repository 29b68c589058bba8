"""The requests of OpenAI's API, as far as a deployed model can honour them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator, model_validator

from modelyard.errors import PermanentError
from modelyard.inference.grammar_trial import first_fault
from modelyard.inference.request import SERVER_STOP_STRINGS
from modelyard.inference.steering import Form, Schema
from modelyard.schemas.mistakes import explain
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.gateway.api.chat import MOST_PROMPTS
from modelyard.services.gateway.api.openai_fields import notes_on, refuse_any_of
from modelyard.services.gateway.api.openai_messages import Messages, NamedTool, ResponseFormat

_MOST_LOGPROBS = 20
_MOST_LISTED_TOKENS = 1024

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
_TokenIds = Annotated[list[TokenId], Field(min_length=1)]
_Bias = dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Sampling(BaseModel, extra="allow"):
    """What is left out is the submission's own. A field that cannot be honoured is refused."""

    model: str = Field(description="A submission id.")
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: _Bias = Field({}, max_length=_MOST_LISTED_TOKENS)
    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] = Field([], max_length=_MOST_LISTED_TOKENS)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    n: int = Field(1, ge=1, le=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _asks_for_the_possible(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        refuse_any_of({name: given[name] for name in given.keys() - cls.model_fields.keys()})
        return given

    @property
    def notes(self) -> list[str]:
        return notes_on(self.model_extra or {})

    def over(self, own: GenerationParams, **more: Any) -> GenerationParams:
        asked = self.model_dump(include=set(_SAMPLING), exclude_none=True)
        if self.stop is not None:
            words = [self.stop] if isinstance(self.stop, str) else self.stop
            asked["stopping_words"] = [word for word in words if word]
        try:
            return GenerationParams(**vars(own) | more | asked)
        except ValidationError as error:
            mistakes = explain(error, GenerationParams).replace("stopping_words", "stop")
            raise PermanentError("bad_request", f"Bad body: {mistakes}") from error

    def for_the_engine(self) -> dict[str, Any]:
        """The fields that it takes as they are."""
        return self.model_dump(include={"logit_bias", "min_tokens"}, exclude_defaults=True)

    def check_schemas(self, tools: Mapping[str, Schema]) -> None:
        """vLLM compiles a schema in the process that serves all, and some crash it. Blocks."""
        schemas = {f"The schema of the tool {name}": schema for name, schema in tools.items()}
        if schema := self.response_format.wanted:
            schemas["The schema of response_format"] = schema
        if fault := first_fault(schemas):
            raise PermanentError("bad_request", "{} cannot be enforced. {}.".format(*fault))

    def _refuse_beside_a_grammar(self, *more: str) -> None:
        for name in ("ignore_eos", "min_tokens", "stop_token_ids", *more):
            if getattr(self, name):
                raise ValueError(f"{name} cannot go with tools or response_format. Leave it out")


_SAMPLING = Sampling.model_fields.keys() & GenerationParams.model_fields.keys()


class ChatCompletionBody(Sampling, Messages):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if self.stream and self.n > 1:
            raise ValueError("A streamed chat has one choice. Leave n out")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        form = self.form()
        if form and form.must_call and not form.tools:
            raise ValueError("tool_choice asks for a call of a tool that is not among the tools")
        if form:
            self._refuse_beside_a_grammar("continue_final_message")
        return self

    def form(self) -> Form | None:
        """None for a reply of free text."""
        choice = self.tool_choice
        named = choice.function.name if isinstance(choice, NamedTool) else None
        offered = [tool.function for tool in self.tools if choice != "none"]
        form = Form(
            schema=self.response_format.wanted,
            tools={it.name: it.arguments_schema for it in offered if named in (None, it.name)},
            must_call=choice not in ("none", "auto"),
            one_call=named is not None or not self.parallel_tool_calls,
            strict=frozenset(it.name for it in offered if it.strict),
        )
        return form if form.schema or form.tools or form.must_call else None


class CompletionBody(Sampling):
    prompt: list[str | _TokenIds] = Field(min_length=1, max_length=MOST_PROMPTS)
    max_tokens: int | None = Field(None, ge=0, description="0 only with echo.")
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator(
        "prompt", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]]
    )
    @classmethod
    def _as_many(cls, prompt: object) -> object:
        many = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if many else [prompt]

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: object) -> object:
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if self.response_format.wanted:
            self._refuse_beside_a_grammar("stop")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        if self.echo and isinstance(self.stop, list) and len(self.stop) > SERVER_STOP_STRINGS:
            raise ValueError(f"With echo, stop takes {SERVER_STOP_STRINGS} words at most")
        return self

    def for_the_engine(self) -> dict[str, Any]:
        own = self.model_dump(include={"add_special_tokens"}, exclude_defaults=True)
        return super().for_the_engine() | own
