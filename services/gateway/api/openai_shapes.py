"""The requests and answers of OpenAI's API, as far as a deployed model can honour them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator, model_validator

from modelyard.errors import PermanentError
from modelyard.schemas.mistakes import explain
from modelyard.schemas.prompting import MOST_MESSAGES, Conversation, GenerationParams, Message
from modelyard.services.gateway.api.chat import MOST_PROMPTS

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
}
"""Fields that would change the answer, each with the values that ask for nothing."""

_TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(min_length=1)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Sampling(BaseModel):
    """What is left out is the submission's own. Other fields of OpenAI's are ignored."""

    model: str = Field(description="A submission id.")
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] | None = None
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
        for name, harmless in _UNSUPPORTED.items():
            if name in given and given[name] not in harmless:
                raise ValueError(f"{name} is not supported. Leave it out")
        return given

    def over(self, own: GenerationParams, **more: Any) -> GenerationParams:
        asked = self.model_dump(include=set(GenerationParams.model_fields), exclude_none=True)
        if self.stop is not None:
            words = [self.stop] if isinstance(self.stop, str) else self.stop
            asked["stopping_words"] = [word for word in words if word]
        try:
            return GenerationParams(**vars(own) | more | asked)
        except ValidationError as error:
            mistakes = explain(error, GenerationParams).replace("stopping_words", "stop")
            raise PermanentError("bad_request", f"Bad body: {mistakes}") from error


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] = []

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart] | None)
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content or []

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)


class ChatCompletionBody(Sampling):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _streams_one(self) -> Self:
        if self.stream and self.n > 1:
            raise ValueError("A streamed chat has one choice. Leave n out")
        return self

    def conversation(self) -> Conversation:
        senders = {"user": "user", "assistant": "bot"}
        return Conversation(
            memory="\n\n".join(said.text for said in self.messages if said.role not in senders),
            chat_history=[
                Message(sender=senders[said.role], message=said.text)
                for said in self.messages
                if said.role in senders
            ],
        )


class CompletionBody(Sampling):
    prompt: list[str | _TokenIds] = Field(min_length=1, max_length=MOST_PROMPTS)
    ignore_eos: bool = False

    @field_validator(
        "prompt", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]]
    )
    @classmethod
    def _as_many(cls, prompt: object) -> object:
        many = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if many else [prompt]


class TokenCounts(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Said(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class Choice(BaseModel):
    index: int
    finish_reason: str | None
    logprobs: None = None


class ChatChoice(Choice):
    message: Said


class TextChoice(Choice):
    text: str


class Answer(BaseModel):
    id: str
    created: int
    model: str
    usage: TokenCounts | None = None


class ChatCompletion(Answer):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class TextCompletion(Answer):
    object: Literal["text_completion"] = "text_completion"
    choices: list[TextChoice]


class Model(BaseModel):
    """OpenAI's fields, and the `name` and `ready` of KServe's."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str
    name: str
    ready: bool
    model_name: str
    ranking_group: str
    asleep: bool = Field(description="It is ready, but a request must wait for it to wake.")


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]
