"""A model's tokenizer, in vLLM's shapes. It wakes no model."""

from operator import not_

from pydantic import BaseModel, Field, RootModel

from modelyard.errors import PermanentError
from modelyard.inference.prompts import whole_prompt
from modelyard.services.gateway.api.openai_messages import Messages
from modelyard.services.gateway.api.openai_shapes import TokenId
from modelyard.services.gateway.calls import Call
from modelyard.system.threads import off_loop


class _OfAModel(BaseModel, extra="forbid"):
    model: str = Field(description="A submission id.")


class TextToTokenize(_OfAModel):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class ChatToTokenize(_OfAModel, Messages):
    return_token_strs: bool = False


class ToTokenize(RootModel[TextToTokenize | ChatToTokenize]):
    """A `prompt`, or a chat's `messages`."""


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
    asked = body.root
    record = await call.gateway.catalog.for_chat(asked.model)
    tokenizer = (await call.gateway.models.acquire(record, rewards=False)).tokenizer

    def tokens() -> Tokens:
        if isinstance(asked, TextToTokenize):
            ids, notes = tokenizer.encode_raw(asked.prompt, asked.add_special_tokens), []
        else:
            prompt = whole_prompt(asked.chat(), record.formatter, tokenizer)
            ids, notes = prompt.token_ids, list(prompt.notes)
        texts = [tokenizer.decode([each]) for each in ids] if asked.return_token_strs else None
        return Tokens(
            count=len(ids), max_model_len=record.context, tokens=ids, token_strs=texts, notes=notes
        )

    return await off_loop(tokens)


async def detokenize(call: Call, body: ToDetokenize) -> Detokenized:
    """The text of token ids, special tokens included."""
    record = await call.gateway.catalog.for_chat(body.model)
    tokenizer = (await call.gateway.models.acquire(record, rewards=False)).tokenizer
    if (highest := max(body.tokens, default=0)) >= tokenizer.vocabulary_size:
        raise PermanentError(
            "bad_request",
            f"There is no token {highest}: the vocabulary has {tokenizer.vocabulary_size}.",
        )
    return Detokenized(prompt=await off_loop(lambda: tokenizer.decode(body.tokens)))
