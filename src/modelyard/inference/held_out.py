"""Puts a held-out example to a model: how likely its reference turns are, and what it replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from modelyard.errors import PermanentError, TemporaryError
from modelyard.inference.chat import Ask, ChatModel, Reply
from modelyard.inference.messages import SYSTEM_ROLES, Chat, Said, opening, paragraphs
from modelyard.inference.prompts import build_prompt, whole_prompt
from modelyard.inference.request import CompletionRequest
from modelyard.schemas.examples import Example
from modelyard.schemas.prompting import Conversation, GenerationParams, Message
from modelyard.system.threads import off_loop

_LONGEST_OPENING = 16  # tokens that only a prompt has, such as the start of thinking
_NO_REPLY = GenerationParams(temperature=0, stopping_words=[]).model_copy(
    update={"max_output_tokens": 0}
)


@dataclass
class _Text:
    token_ids: list[int]
    scored: list[int]
    """The places of the tokens that the assistant writes."""


async def loss_of(example: Example, model: ChatModel, context: int) -> tuple[float, int]:
    """The nats and the tokens of the assistant's turns, each with the token that ends it."""
    texts = await off_loop(lambda: _texts(example, model))
    if (longest := max((len(text.token_ids) for text in texts), default=0)) >= context:
        cause = f"It has {longest:,} tokens, and the model is served with {context:,}."
        raise PermanentError("too_long", f"{cause} A larger max_input_tokens gives it more.")
    logprobs = [logprob for text in texts for logprob in await _logprobs(text, model)]
    return -sum(logprobs), len(logprobs)


async def reply_to(example: Example, model: ChatModel, seed: int) -> Reply:
    source, conversation = _source(example, example.asked), conversation_of(example)

    def ask() -> Ask:
        prompt = build_prompt(source, model.formatter, model.params, model.tokenizer)
        return model.ask(prompt, model.params, conversation, seed=seed)

    return await model.best(await off_loop(ask), conversation)


def conversation_of(example: Example, messages: Sequence[Said] | None = None) -> Conversation:
    """What it asks, or these of its messages, in the shape that a reward model reads."""
    said = [(it["role"], it.get("content") or "") for it in messages or example.asked]
    system = [text for role, text in said if role in SYSTEM_ROLES]
    history = [
        Message(sender="bot" if role == "assistant" else "user", message=text)
        for role, text in said
        if role not in SYSTEM_ROLES
    ]
    names = dict(zip(("bot_name", "user_name"), example.speakers or (), strict=False))
    memory, prompt = "".join(system[:1]), paragraphs(*system[1:])
    return Conversation(memory=memory, prompt=prompt, chat_history=history, **names)


def _source(example: Example, messages: Sequence[Said]) -> Conversation | Chat:
    return conversation_of(example, messages) if example.speakers else Chat(messages, example.tools)


def _texts(example: Example, model: ChatModel) -> list[_Text]:
    """One text, unless the template writes a turn otherwise once it is no longer the last."""
    ends, texts = {*model.tokenizer.turn_ends()}, list[_Text]()
    for at in example.scored_turns:
        before, turn = _parted(example, at, model)
        # A template may go on after the turn's end, and no model is asked to write that.
        length = next((n for n, token in enumerate(turn, 1) if token in ends), len(turn))
        whole = before + turn[:length]
        earlier = texts.pop().scored if texts and _starts(before, texts[-1].token_ids) else []
        texts.append(_Text(whole, [*earlier, *range(max(1, len(before)), len(whole))]))
    return [text for text in texts if text.scored]


def _parted(example: Example, at: int, model: ChatModel) -> tuple[list[int], list[int]]:
    """The prompt for the turn at this place, and what the template writes from there on."""

    def written(source: Callable[[Sequence[Said]], Conversation | Chat]) -> tuple[list[int], ...]:
        asked, whole = (
            whole_prompt(source(some), model.formatter, model.tokenizer, asks=asks).token_ids
            for some, asks in ((example.messages[:at], True), (example.messages[: at + 1], False))
        )
        same = len([*takewhile(lambda it: it[0] == it[1], zip(asked, whole, strict=False))])
        return asked[:same], asked[same:], whole[same:]

    before, unused, turn = written(partial(_source, example))
    if not unused or model.formatter is not None:
        return before, turn
    # Mistral's templates write the system text into the last question, but only while it is open.
    asked, opening_messages = before + unused, opening(example.messages)
    if at > opening_messages:
        _, unused, turn = written(lambda some: Chat(some[opening_messages:], example.tools))
    if len(unused) > _LONGEST_OPENING or asked[len(asked) - len(unused) :] != unused:
        message = "The chat template writes the question otherwise once it is answered."
        raise PermanentError("bad_chat_template", message)
    return asked[: len(asked) - len(unused)], turn


def _starts(whole: list[int], part: list[int]) -> bool:
    return whole[: len(part)] == part


async def _logprobs(text: _Text, model: ChatModel) -> list[float]:
    sparing = {"return_tokens_as_token_ids": True, "score_from": text.scored[0]}
    request = CompletionRequest(text.token_ids, _NO_REPLY, top_logprobs=0, echo=True, more=sparing)
    scores = (await model.client.complete(request)).candidates[0].scores
    found = [scores[at].logprob if at < len(scores) else None for at in text.scored]
    if None in found:
        raise TemporaryError("service_error", f"{model.name} did not score the whole prompt.")
    return [logprob or 0.0 for logprob in found]
