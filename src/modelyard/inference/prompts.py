"""Builds the prompt for a conversation, within its budget of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from modelyard.inference.chat_template import Turn
from modelyard.inference.control_tokens import clean
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams

_NAME_CHARACTERS = 256
_CHARACTERS_PER_TOKEN = 5  # only the search's first guess
_WORD_CHARACTERS = 32
_FAR_TOO_LONG = 32  # characters a token, which no real text averages


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str
    """What the ids spell, less a BOS that no template wrote."""


_Write = Callable[[str, str, Sequence[Turn]], Prompt]
"""From memory, prompt and messages to the whole prompt, of whatever length."""


def build_prompt(
    conversation: Conversation,
    formatter: Formatter | None,
    params: GenerationParams,
    tokenizer: ChatTokenizer,
) -> Prompt:
    """The prompt, of at most `max_input_tokens` tokens. Blocks: call it off the event loop.

    With no formatter the model's chat template is used, or else the Pygmalion format.
    """
    budget = params.max_input_tokens
    write = _writer(conversation, formatter, tokenizer, budget)
    memory, prompt = conversation.memory, conversation.prompt
    # A message takes at least one token, so that older ones than these can never fit.
    turns = [
        Turn(
            "user" if said.sender in ("user", conversation.user_name) else "assistant", said.message
        )
        for said in conversation.chat_history[-budget:]
    ]

    @cache
    def essentials(cap: int) -> Prompt:
        last = [Turn(role, content[-cap:]) for role, content in turns[-1:]]
        return write(memory[:cap], prompt[:cap], last)

    whole = max(1, len(memory), len(prompt), *(len(turn.content) for turn in turns[-1:]))
    cap = _most_that_fits(essentials, 1, whole, budget)
    if cap is None:
        return _tail(essentials(budget * _CHARACTERS_PER_TOKEN), budget, tokenizer)
    if cap < whole or len(turns) < 2:
        return essentials(cap)
    by_message = formatter is not None and formatter.truncate_by_message
    return _with_history(lambda kept: write(memory, prompt, kept), turns, budget, by_message)


def _writer(
    conversation: Conversation, formatter: Formatter | None, tokenizer: ChatTokenizer, budget: int
) -> _Write:
    control, template = tokenizer.control, tokenizer.chat_template

    def guard(text: str) -> str:
        return control.guard(clean(text))

    def fill(template: str, **values: str) -> str:
        values["bot_name"] = conversation.bot_name[:_NAME_CHARACTERS]
        values["user_name"] = conversation.user_name[:_NAME_CHARACTERS]
        return control.mark(template).format_map({k: clean(v) for k, v in values.items()})

    def write(memory: str, prompt: str, turns: Sequence[Turn]) -> Prompt:
        if formatter is None and template is not None:
            system = guard("\n\n".join(filter(None, (memory, prompt))))
            guarded = [Turn(role, guard(content)) for role, content in turns]
            return _encode(control.mark(template.render(system, guarded)), tokenizer)
        form = formatter or Formatter()
        lines = {"user": form.user_template, "assistant": form.bot_template}
        newest_first = (fill(lines[role], message=content) for role, content in reversed(turns))
        parts = [
            fill(form.memory_template, memory=memory),
            fill(form.prompt_template, prompt=prompt),
            *reversed(_until_past(newest_first, budget * _FAR_TOO_LONG)),
            fill(form.response_template),
        ]
        return _encode("".join(parts), tokenizer)

    return write


def _until_past(lines: Iterable[str], characters: int) -> list[str]:
    """A long template over many short messages would otherwise give gigabytes to tokenize."""
    kept = []
    for line in lines:
        kept.append(line)
        if (characters := characters - len(line)) < 0:
            break
    return kept


def _encode(marked: str, tokenizer: ChatTokenizer) -> Prompt:
    ids = tokenizer.control.encode(marked)
    if (bos := tokenizer.bos_id) is not None:
        # A template's own BOS may follow stray white space, and may be doubled.
        while bos in ids and not tokenizer.decode(ids[: ids.index(bos)]).strip():
            ids = ids[ids.index(bos) + 1 :]
        ids = [bos, *ids]
    # No server takes an empty prompt, and the end of a text is the start of the next.
    ids = ids or list(tokenizer.eos_ids[:1]) or tokenizer.encode("\n")
    return Prompt(ids, tokenizer.control.unmark(marked))


def _tail(prompt: Prompt, budget: int, tokenizer: ChatTokenizer) -> Prompt:
    """For a budget that the templates alone exceed: the end, which asks for the reply."""
    opening = [] if tokenizer.bos_id is None or budget == 1 else [tokenizer.bos_id]
    ids = prompt.token_ids[len(opening) :][len(opening) - budget :]
    return Prompt(opening + ids, tokenizer.decode(ids))


def _with_history(
    write: Callable[[Sequence[Turn]], Prompt], turns: list[Turn], budget: int, by_message: bool
) -> Prompt:
    """The prompt with as much of the history's end as fits. The last message is known to."""
    # Characters from the history's end to each message's start; an empty message counts as one.
    starts = list(accumulate(len(turn.content) or 1 for turn in reversed(turns)))

    @cache
    def keeping(characters: int) -> Prompt:
        older = bisect_left(starts, characters)
        (role, content), *rest = turns[-older - 1 :]
        return write([Turn(role, content[starts[older] - characters :]), *rest])

    characters = _most_that_fits(keeping, starts[0], starts[-1], budget) or starts[0]
    older = bisect_left(starts, characters)
    # Half a word can take more tokens than all of it, so the whole message may fit after all.
    nearly_whole = starts[older] - characters < _WORD_CHARACTERS
    choices = [starts[older]] if nearly_whole else []
    choices += reversed(starts[:older]) if by_message else [characters]
    return next(prompt for prompt in map(keeping, choices) if len(prompt.token_ids) <= budget)


def _most_that_fits(
    write: Callable[[int], Prompt], least: int, most: int, budget: int
) -> int | None:
    """The most characters, from `least` to `most`, whose prompt fits; None if not even `least`.

    Tokens grow almost in step with characters, so interpolation needs only a few tries, and never
    tokenizes much more than what fits.
    """

    def tokens(characters: int) -> int:
        return len(write(characters).token_ids)

    low, high = least, min(most, least + budget * _CHARACTERS_PER_TOKEN)
    while tokens(high) <= budget:
        if high == most:
            return most
        low, high = high, min(most, high * 2)
    if tokens(low) > budget:
        return None
    halve = False
    while high - low > 1 and tokens(low) < budget:
        span = high - low
        share = 0.5 if halve else (budget + 0.5 - tokens(low)) / (tokens(high) - tokens(low))
        guess = low + min(span - 1, max(1, round(span * share)))
        low, high = (guess, high) if tokens(guess) <= budget else (low, guess)
        # Interpolation crawls at a step, such as a message's header, where halving does not.
        halve = not halve and high - low > span / 2 and span < budget
    return low
