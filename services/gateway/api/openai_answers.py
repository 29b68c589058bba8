"""The answers of OpenAI's API."""

import secrets
from collections.abc import Sequence
from itertools import accumulate
from operator import not_
from typing import Literal, Self

from pydantic import BaseModel, Field

from modelyard.inference.completions import Usage
from modelyard.inference.samples import Candidate, Delta, Score, ToolCall

_CALL_ID_LENGTH = 9  # Mistral's templates take no other


class TokenCounts(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, usages: Sequence[Usage | None]) -> Self | None:
        known = [usage for usage in usages if usage is not None]
        if not known or len(known) < len(usages):
            return None
        read = sum(usage.prompt_tokens for usage in known)
        written = sum(usage.completion_tokens for usage in known)
        return cls(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)


class MadeCall(BaseModel):
    index: int
    id: str = Field(default_factory=lambda: secrets.token_hex()[:_CALL_ID_LENGTH])
    type: Literal["function"] = "function"
    function: ToolCall


class Said(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None = Field(description="Null where there are only tool calls.")
    reasoning: str = Field("", exclude_if=not_)
    reasoning_content: str = Field("", exclude_if=not_, description="The same, by its older name.")
    tool_calls: list[MadeCall] = Field([], exclude_if=not_)

    @classmethod
    def of(cls, said: Candidate | Delta, calls: Sequence[ToolCall], first_call: int = 0) -> Self:
        return cls(
            content=said.text or (None if calls else ""),
            reasoning=said.reasoning,
            reasoning_content=said.reasoning,
            tool_calls=[MadeCall(index=n, function=it) for n, it in enumerate(calls, first_call)],
        )


class LikelyToken(BaseModel):
    token: str
    logprob: float
    bytes: list[int] | None = Field(description="Null for a token that is part of a character.")


class ChosenToken(LikelyToken):
    top_logprobs: list[LikelyToken]


class ChatLogprobs(BaseModel):
    content: list[ChosenToken]

    @classmethod
    def of(cls, scores: Sequence[Score], top: int) -> Self:
        def likely(token: str, logprob: float | None) -> dict[str, object]:
            spelled = None if "\ufffd" in token else list(token.encode())
            return {"token": token, "logprob": logprob, "bytes": spelled}

        def chosen(score: Score) -> dict[str, object]:
            best = sorted((score.likeliest or {}).items(), key=lambda pair: -pair[1])[:top]
            return likely(score.token, score.logprob) | {"top_logprobs": [likely(*b) for b in best]}

        return cls.model_validate({"content": list(map(chosen, scores))})


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]

    @classmethod
    def of(cls, scores: Sequence[Score], offset: int = 0) -> Self:
        tokens = [score.token for score in scores]
        return cls(
            tokens=tokens,
            token_logprobs=[score.logprob for score in scores],
            top_logprobs=[score.likeliest for score in scores],
            text_offset=list(accumulate(map(len, tokens), initial=offset))[:-1],
        )


class Choice(BaseModel):
    index: int
    finish_reason: str | None


class ChatChoice(Choice):
    message: Said
    logprobs: ChatLogprobs | None = None


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None = None


class Answer(BaseModel):
    id: str
    created: int
    model: str
    usage: TokenCounts | None = None
    notes: list[str] = Field([], exclude_if=not_, description="What was cut, changed or left out.")


class ChatCompletion(Answer):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class TextCompletion(Answer):
    object: Literal["text_completion"] = "text_completion"
    choices: list[TextChoice]


class Model(BaseModel):
    """OpenAI's fields, the `max_model_len` of vLLM's, and the `name` and `ready` of KServe's."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str
    name: str
    ready: bool
    model_name: str
    ranking_group: str
    asleep: bool = Field(description="It is ready, but a request must wait for it to wake.")
    max_model_len: int | None = Field(
        None, description="The most tokens of a prompt and its reply."
    )


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]
