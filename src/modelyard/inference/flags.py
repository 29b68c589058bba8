"""Finds what is wrong with a reply, whatever was asked, and says when that marks its model."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import get_args

from modelyard.inference.babble import is_gibberish, loops
from modelyard.inference.chat import ChatModel, Reply
from modelyard.inference.samples import Candidate
from modelyard.schemas.flags import Flag
from modelyard.schemas.prompting import Formatter

_FLAGS: tuple[Flag, ...] = get_args(Flag)
_FEWEST_TELLING_TOKENS = 3  # one or two can be blank, or the same, in a sound reply
_ROOM_TO_END = 512  # tokens. Under a smaller budget, a sound model's replies are often all cut.

_MARKS_ALONE = {"empty": 1 / 4, "leaks": 1 / 4, "never_ends": 9 / 10}
_MARK_TOGETHER = 1 / 2
_FEWEST_MARKING = 2

_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`|<s>[^<\n]+</s>", re.DOTALL)
_MARKERS = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|</s>|\[/?INST\]|<(?:start|end)_of_turn>")
_ROLE_LINE = re.compile(
    r"^(?:(?:user|assistant|system)$|(?:User|Human|Assistant|USER|ASSISTANT):"
    r"|### (?:Instruction|Response|User|Human|Assistant):)",
    re.MULTILINE,
)
_SPEAKER = re.compile(r"^\w[^\n:]{0,40}:(?= |\Z)", re.MULTILINE)


def flags_of(reply: Reply, model: ChatModel) -> tuple[Flag, ...]:
    """Of the chosen candidate. Blocks: call it off the event loop."""
    answer = reply.candidates[0]
    if answer.calls:
        return ()
    said = _thoughts_if_cut(answer)
    is_looping = bool(said.text) and (is_degenerate(answer) or loops(said))
    found = {
        "loops": is_looping,
        "gibberish": bool(said.text) and not is_looping and is_gibberish(said, model.tokenizer),
        "empty": not said.text and is_degenerate(answer),
        "never_ends": answer.finish_reason == "length" and len(answer.tokens) >= _ROOM_TO_END,
        "leaks": _leaks_tokens(answer, model) or _leaks_roles(reply, model),
    }
    return tuple(flag for flag in _FLAGS if found[flag])


def marked(replies: Sequence[Collection[str]]) -> tuple[Flag, ...]:
    """What a model is marked with, given the flags of each of its replies."""

    def is_share(count: int, share: float) -> bool:
        return count >= max(_FEWEST_MARKING, share * len(replies))

    counts = Counter(flag for flags in replies for flag in set(flags))
    marks = {flag for flag, share in _MARKS_ALONE.items() if is_share(counts[flag], share)}
    # A long, sound answer is cut now and then, which is no sign of ruin.
    del counts["never_ends"]
    if is_share(sum(not counts.keys().isdisjoint(flags) for flags in replies), _MARK_TOGETHER):
        marks |= {flag for flag, count in counts.items() if 3 * count >= max(counts.values())}
    return tuple(flag for flag in _FLAGS if flag in marks)


def is_degenerate(reply: Candidate) -> bool:
    """Whether it is empty, or one token over and over."""
    said = _thoughts_if_cut(reply)
    if not said.text:
        is_cut = said.finish_reason == "length"
        too_few = len(said.tokens) < _FEWEST_TELLING_TOKENS and "".join(said.tokens).isspace()
        return not (is_cut and (too_few or reply.lapse))
    tokens = [token.strip() for token in said.tokens if token.strip()] or said.text.split()
    ((commonest, count),) = Counter(tokens).most_common(1)
    return count >= _FEWEST_TELLING_TOKENS and not said.text.replace(commonest, "").strip()


def _thoughts_if_cut(reply: Candidate) -> Candidate:
    """A model that ran out of tokens before its answer is judged by its reasoning."""
    if reply.lapse and reply.finish_reason == "length":
        return Candidate(reply.reasoning, [], None, "length")
    return reply


def _leaks_tokens(answer: Candidate, model: ChatModel) -> bool:
    """Its own control tokens, which a server hides, or any model's, spelled out in prose."""
    tokenizer = model.tokenizer
    control, template = tokenizer.control, tokenizer.chat_template
    own = {*control.found("".join(tokenizer.thinking() or ()))}
    own |= tokenizer.markup(template).own if template else set()
    # Some templates have tokens around every answer, so only those amid its words count.
    words = [at for at, it in enumerate(answer.tokens) if it.strip() and it not in control.ids]
    within = answer.tokens[words[0] : words[-1]] if words else []
    hidden = {token for token in within if token in control.ids}
    return bool((hidden | {*_MARKERS.findall(_CODE.sub("", answer.text))}) - own)


def _leaks_roles(reply: Reply, model: ChatModel) -> bool:
    """Whether a line of it opens a turn, by a usual role or by a name that the prompt uses."""
    prose = _CODE.sub("", reply.text)
    formatter = model.formatter or (None if model.tokenizer.chat_template else Formatter())
    has_names = formatter is not None and "{user_name}" in formatter.user_template
    speakers = set(_SPEAKER.findall(reply.prompt.text)) if has_names else set()
    return bool(_ROLE_LINE.search(prose) or speakers & {*_SPEAKER.findall(prose)})
