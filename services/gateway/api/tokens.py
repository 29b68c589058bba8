"""A model's tokenizer, in vLLM's shapes. It wakes no model."""

from operator import not_
from typing import Self

from pydantic import BaseModel, Field, model_validator

from modelyard.errors import PermanentError
from modelyard.inference.prompts import whole_prompt
from modelyard.schemas.prompting import MOST_MESSAGES
from modelyard.services.gateway.api.openai_messages import ChatMessage, Messages
from modelyard.services.gateway.api.openai_shapes import TokenId
from modelyard.services.gateway.calls import Call
from modelyard.system.threads import off_loop


class _OfAModel(BaseModel, extra="forbid"):
    model: str = Field(description="A submission id.")


class ToTokenize(_OfAModel, Messages):
    """A `prompt`, or a chat's `messages`."""

    prompt: str | None = None
    messages: list[ChatMessage] = Field([], max_length=MOST_MESSAGES)
    add_special_tokens: bool | None = Field(None, description="By default only to a prompt.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_of_the_two(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("Give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError(
                "A chat's special tokens are its template's. Leave add_special_tokens out"
            )
        return self


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None
    notes: list[str] = Field(exclude_if=not_)


class ToDetokenize(_OfAModel):
    tokens: list[TokenId]


class Detokenized(BaseModel):
    prompt: str


async def tokenize(call: Call, body: ToTokenize) -> Tokens:
    """The token ids of a text, or of a chat's whole prompt."""
    record = await call.for_chat(body.model)
    tokenizer = (await call.gateway.models.acquire(record, rewards=False)).tokenizer

    def tokens() -> Tokens:
        if body.prompt is not None:
            ids, notes = tokenizer.encode_raw(body.prompt, body.add_special_tokens is not False), []
        else:
            prompt = whole_prompt(body.chat(tokenizer), record.formatter, tokenizer)
            ids, notes = prompt.token_ids, list(prompt.notes)
        texts = [tokenizer.decode([each]) for each in ids] if body.return_token_strs else None
        return Tokens(
            count=len(ids), max_model_len=record.context, tokens=ids, token_strs=texts, notes=notes
        )

    return await off_loop(tokens)


async def detokenize(call: Call, body: ToDetokenize) -> Detokenized:
    """The text of token ids, special tokens included."""
    record = await call.for_chat(body.model)
    tokenizer = (await call.gateway.models.acquire(record, rewards=False)).tokenizer
    if (highest := max(body.tokens, default=0)) >= tokenizer.vocabulary_size:
        raise PermanentError(
            "bad_request",
            f"There is no token {highest}: the vocabulary has {tokenizer.vocabulary_size}.",
        )
    return Detokenized(prompt=await off_loop(lambda: tokenizer.decode(body.tokens)))
