"""Preferences and thumbs as the conversational rows that TRL's DPO and KTO trainers read."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from modelyard.bus.link import Link
from modelyard.inference import reshaping
from modelyard.inference.control_tokens import clean
from modelyard.inference.messages import Chat, Said
from modelyard.inference.prompts import as_messages
from modelyard.schemas.arena import Preference
from modelyard.schemas.feedback import KEPT_CHARACTERS, Feedback
from modelyard.schemas.prompting import Conversation
from modelyard.state.feedback import Thumbs
from modelyard.state.preferences import Preferences
from modelyard.state.votes import Votes

Row = dict[str, Any] | str
"""A row, or what was left out in its place."""

_FOR_ANY_TEMPLATE = (
    reshaping.developer_as_system,
    reshaping.one_opening_system,
    reshaping.calls_as_text,
    reshaping.no_late_system,
    reshaping.alternating,
)


async def dpo_rows(link: Link) -> AsyncGenerator[Row]:
    with_text = set()
    async with contextlib.aclosing((await Preferences.open(link)).read()) as kept:
        async for key, preference in kept:
            with_text.add(key)
            yield dpo_row(preference)
    async with contextlib.aclosing((await Votes.open(link)).read()) as counted:
        async for _, vote in counted:
            if vote.battle_id not in with_text:
                yield "votes whose text is not kept"


async def kto_rows(link: Link) -> AsyncGenerator[Row]:
    async with contextlib.aclosing((await Thumbs.open(link)).read()) as given:
        async for _, feedback in given:
            yield kto_row(feedback)


def dpo_row(preference: Preference) -> Row:
    if preference.winner == "tie":
        return "ties"
    if preference.reply_a == preference.reply_b:
        return "votes on two identical replies"
    a, b = (preference.model_a, preference.reply_a), (preference.model_b, preference.reply_b)
    (winner, chosen), (loser, rejected) = (a, b) if preference.winner == "model_a" else (b, a)
    return {
        "prompt": plain_turns(preference.prompt),
        "chosen": _reply(chosen),
        "rejected": _reply(rejected),
        "chosen_model": winner,
        "rejected_model": loser,
    }


def kto_row(feedback: Feedback) -> Row:
    if not feedback.for_training:
        return "thumbs given while keep_battle_text was off"
    messages = as_messages(Conversation.model_validate(feedback, from_attributes=True))
    if not messages or messages[-1]["role"] != "assistant":
        return "thumbs on a conversation that does not end with a reply"
    *prompt, reply = messages
    if len(reply["content"]) >= KEPT_CHARACTERS:
        return "thumbs on a reply that was too long to keep whole"
    if all(said["role"] != "user" for said in prompt):
        return "thumbs on a greeting, which answers no message"
    return {
        "prompt": plain_turns(prompt),
        "completion": _reply(reply["content"]),
        "label": feedback.thumbs_up,
        "model": feedback.submission_id,
    }


def plain_turns(messages: Sequence[Said]) -> list[dict[str, str]]:
    """Roles and text alone, in an order that strict chat templates accept."""
    chat, _ = reshaping.reshape(Chat(messages), _FOR_ANY_TEMPLATE)
    return [
        {"role": said["role"], "content": clean(said.get("content") or "")}
        for said in chat.messages
    ]


def _reply(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]
