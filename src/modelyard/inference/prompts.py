"""Builds the prompt for a conversation, whole or within its budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

from modelyard.inference import cutting
from modelyard.inference.messages import Chat, Said, bad_request, opening, paragraphs
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.inference.writers import NAME_CHARACTERS, formatter_writer, template_writer
from modelyard.schemas.prompting import MOST_CHARACTERS, Conversation, Formatter, GenerationParams

_FAR_TOO_LONG = 32  # characters a token, which no real text averages
_MAY_FIT = 8
_CUT = "The prompt was cut"
_LONGEST_TEXT = 2 * MOST_CHARACTERS


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str
    """What the ids spell, less a BOS that no template wrote."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """A sentence for whatever was cut, moved or left out."""

    @property
    def is_cut(self) -> bool:
        return any(note.startswith(_CUT) for note in self.notes)


def whole_prompt(
    chat: Conversation | Chat,
    formatter: Formatter | None,
    tokenizer: ChatTokenizer,
    *,
    asks: bool = True,
) -> Prompt:
    """The prompt, however many tokens it takes. Blocks: call it off the event loop.

    Unless it `asks` for a reply, it ends with the last message, as a text for training does.
    """
    drafts = _Drafts(chat, formatter, tokenizer, _LONGEST_TEXT)
    if not asks:
        drafts.chat = replace(drafts.chat, add_generation_prompt=False)
    return drafts.prompt(drafts.write(drafts.system, drafts.history, longest=_LONGEST_TEXT))


def build_prompt(
    conversation: Conversation | Chat,
    formatter: Formatter | None,
    params: GenerationParams,
    tokenizer: ChatTokenizer,
) -> Prompt:
    """The prompt, of at most `max_input_tokens` tokens. Blocks: call it off the event loop.

    With no formatter the model's chat template is used, or else the Pygmalion format.
    """
    budget = params.max_input_tokens
    drafts = _Drafts(conversation, formatter, tokenizer, budget * _FAR_TOO_LONG)
    # Most conversations fit, and a template may take the whole of one where it refuses a part.
    if cutting.size(drafts.chat.messages) <= budget * _MAY_FIT:
        whole = drafts.write(drafts.system, drafts.history)
        if len(whole.ids) <= budget:
            return drafts.prompt(whole)
    return _cut(drafts, budget, by_message=formatter is not None and formatter.truncate_by_message)


def as_messages(conversation: Conversation) -> list[Said]:
    """The whole conversation, as a chat template is given it."""
    memory, prompt, *history = _as_chat(conversation).messages
    return [*_one_system([memory, prompt], conversation), *history]


class _Draft(NamedTuple):
    ids: list[int]
    marked: str
    notes: list[str]


class _Drafts:
    """Writes prompts from parts of one conversation, and tokenizes only what is new in each."""

    def __init__(
        self,
        source: Conversation | Chat,
        formatter: Formatter | None,
        tokenizer: ChatTokenizer,
        characters: int,
    ) -> None:
        self.chat = source if isinstance(source, Chat) else _as_chat(source)
        self.chat.check()
        count = opening(self.chat.messages)
        self.system, self.history = self.chat.messages[:count], list(self.chat.messages[count:])
        if formatter is not None and self.chat.template is not None:
            raise bad_request("chat_template cannot be used: this submission has a formatter.")
        template = None if formatter else tokenizer.template_for(self.chat)
        self._source, self.tokenizer, self._templated = source, tokenizer, template is not None
        self._encode = cache(tokenizer.control.encode)
        self._write = (
            template_writer(template, tokenizer)
            if template
            else formatter_writer(formatter or Formatter(), source, tokenizer.control, characters)
        )

    def write(
        self, system: Sequence[Said], history: Sequence[Said], longest: int | None = None
    ) -> _Draft:
        tokenizer, messages = self.tokenizer, [*system, *history]
        if self._templated and isinstance(self._source, Conversation):
            messages = [*_one_system(system, self._source), *history]
            messages = messages or [{"role": "user", "content": ""}]
        marked, notes = self._write(replace(self.chat, messages=messages))
        if longest is not None and len(marked) > longest:
            raise bad_request(
                f"The prompt would have more than {longest:,} characters. Send less of the "
                "conversation."
            )
        ids = list(chain.from_iterable(map(self._encode, tokenizer.control.pieces(marked))))
        if not self._templated and (bos := tokenizer.bos_id) is not None:
            # A formatter's own BOS may follow stray white space, and may be doubled.
            while bos in ids and not tokenizer.decode(ids[: ids.index(bos)]).strip():
                ids = ids[ids.index(bos) + 1 :]
            ids = [bos, *ids]
        # No server takes an empty prompt, and the end of a text is the start of the next.
        return _Draft(ids or list(tokenizer.eos_ids[:1]) or tokenizer.encode("\n"), marked, notes)

    def prompt(self, draft: _Draft, *notes: str) -> Prompt:
        text = self.tokenizer.control.unmark(draft.marked)
        return Prompt(draft.ids, text, (*notes, *draft.notes))


def _cut(drafts: _Drafts, budget: int, *, by_message: bool) -> Prompt:
    system, groups = drafts.system, cutting.exchanges(drafts.history)
    last = groups[-1] if groups else []
    cut = f"{_CUT} to fit max_input_tokens, which is {budget:,} tokens"

    @cache
    def essentials(cap: int) -> _Draft:
        beginnings = [{**said, "content": (said.get("content") or "")[:cap]} for said in system]
        return drafts.write(beginnings, [cutting.ending(said, cap) for said in last])

    whole = max(1, cutting.longest_text([*system, *last]))
    cap = cutting.most_that_fits(lambda cap: len(essentials(cap).ids), 1, whole, budget)
    if cap is None:
        if drafts.chat.tools or drafts.chat.documents:
            raise bad_request(
                f"The tools and documents alone make a prompt of {len(essentials(1).ids):,} "
                f"tokens, and max_input_tokens is {budget:,}. Send fewer, or raise that limit."
            )
        too_long = drafts.prompt(essentials(budget * cutting.CHARACTERS_PER_TOKEN))
        return _tail(too_long, budget, drafts.tokenizer, f"{cut}: only its end is left.")
    if cap < whole:
        left = "the system text and the last message are left, and the longest were shortened"
        return drafts.prompt(essentials(cap), f"{cut}: only {left}.")
    if len(groups) < 2:
        return drafts.prompt(essentials(cap))

    @cache
    def keeping(kept: cutting.Kept) -> _Draft:
        return essentials(cap) if kept == (1, 0) else drafts.write(system, kept.of(groups))

    kept = cutting.recent_history(
        lambda kept: len(keeping(kept).ids), groups, budget, by_message=by_message
    )
    notes = [f"{cut}: the oldest history was left out."] * (kept.whole < len(groups))
    return drafts.prompt(keeping(kept), *notes)


def _as_chat(conversation: Conversation) -> Chat:
    """Its memory and prompt are two system messages, so that each is cut by itself."""
    users = ("user", conversation.user_name)
    system = [("system", conversation.memory), ("system", conversation.prompt)]
    history = [
        ("user" if said.sender in users else "assistant", said.message)
        for said in conversation.chat_history
    ]
    return Chat([{"role": role, "content": content} for role, content in system + history])


def _one_system(system: Sequence[Said], conversation: Conversation) -> list[Said]:
    text = paragraphs(*(said["content"] for said in system), _introduction(conversation))
    return [{"role": "system", "content": text}] if text else []


def _introduction(conversation: Conversation) -> str:
    """A chat template has no place for names, so the system message gives those that were set."""
    sentences = {"bot_name": "Your name is {}.", "user_name": "The user's name is {}."}
    return " ".join(
        sentence.format(name[:NAME_CHARACTERS])
        for key, sentence in sentences.items()
        if (name := getattr(conversation, key)) not in ("", Conversation.model_fields[key].default)
    )


def _tail(prompt: Prompt, budget: int, tokenizer: ChatTokenizer, note: str) -> Prompt:
    """For a budget that the templates alone exceed: the end, which asks for the reply."""
    first = prompt.token_ids[:1] if prompt.token_ids[0] == tokenizer.bos_id and budget > 1 else []
    ids = prompt.token_ids[len(first) :][len(first) - budget :]
    return Prompt(first + ids, tokenizer.decode(ids), (note, *prompt.notes))
