"""Thumbs up and down, read back in the shape that Chaiverse's client takes apart."""

import hashlib
import uuid
from datetime import datetime
from operator import not_

from pydantic import BaseModel, Field

from modelyard.schemas.feedback import KEPT_CHARACTERS, Feedback
from modelyard.schemas.prompting import Message
from modelyard.schemas.stages import now
from modelyard.services.gateway.api.chat import ChatBody
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.thumb_counts import Counts

_LONGEST_NAME = 256
_KEPT = "This conversation is kept with your thumb, and may be used to train models."


class FeedbackBody(ChatBody, frozen=True):
    thumbs_up: bool
    text: str = Field("", max_length=2000, description="A comment.")
    conversation_id: str | None = Field(
        None, max_length=200, description="A later thumb with the same id replaces this one."
    )


class Sender(BaseModel):
    name: str
    uid: str


class SentMessage(BaseModel):
    sender: Sender
    content: str
    sent_date: datetime
    """That of the thumb, since no earlier time is known."""
    deleted: bool = False


class Entry(BaseModel):
    conversation_id: str
    model_name: str
    thumbs_up: bool
    text: str
    messages: list[SentMessage]
    public: bool = True


class AllFeedback(Counts):
    feedback: dict[str, Entry]


class Given(Counts):
    notes: list[str] = Field([], exclude_if=not_, description="What the sender must be told.")


async def give(call: Call, body: FeedbackBody) -> Given:
    """Give a conversation a thumb up or down. The model's developer can then read it."""
    record = await call.named(call.submission_id)
    # Asked first too, so that a thumb whose count cannot be told is refused before it is stored.
    await call.gateway.thumb_counts.current(record.rated_as)
    for_training = call.gateway.settings.keep_battle_text
    await call.gateway.thumbs.give(
        Feedback(
            submission_id=record.submission_id,
            sender=call.key.name,
            conversation_id=body.conversation_id or uuid.uuid4().hex,
            time=now(),
            thumbs_up=body.thumbs_up,
            text=body.text,
            chat_history=_end_of(body.chat_history),
            bot_name=body.bot_name[:_LONGEST_NAME],
            user_name=body.user_name[:_LONGEST_NAME],
            edition=None if record.rated_as == record.submission_id else record.rated_as,
            for_training=for_training,
            memory=body.memory[:KEPT_CHARACTERS] if for_training else "",
            prompt=body.prompt[:KEPT_CHARACTERS] if for_training else "",
        )
    )
    counts = await call.gateway.thumb_counts.current(record.rated_as)
    return Given(notes=[_KEPT] * for_training, **dict(counts))


async def read(call: Call) -> AllFeedback:
    """A model's thumbs. Only its owner also gets the conversations, the latest 1,000."""
    record = await call.named(call.submission_id)
    counts = await call.gateway.thumb_counts.current(record.rated_as)
    given = await call.gateway.thumbs.latest(record.rated_as) if call.owns(record) else []
    entries = [_entry(feedback, record.model_name) for feedback in given]
    by_id = {entry.conversation_id: entry for entry in entries}
    return AllFeedback(feedback=by_id, **dict(counts))


def _end_of(history: list[Message]) -> list[Message]:
    kept, room = [], KEPT_CHARACTERS
    for said in reversed(history):
        if room <= 0:
            break
        kept.append(Message(sender=said.sender[:_LONGEST_NAME], message=said.message[-room:]))
        room -= len(kept[-1].sender) + len(said.message) + 1
    return kept[::-1]


def _entry(feedback: Feedback, model_name: str) -> Entry:
    bot = Sender(name=feedback.bot_name, uid=f"_bot_{_alias(feedback.bot_name)}")
    user = Sender(name=feedback.user_name, uid=_alias(feedback.sender))
    return Entry(
        conversation_id=f"{bot.uid}_{user.uid}_{feedback.conversation_id}",
        model_name=model_name,
        thumbs_up=feedback.thumbs_up,
        text=feedback.text,
        messages=[
            SentMessage(
                sender=user if said.sender in ("user", user.name) else bot,
                content=said.message,
                sent_date=feedback.time,
            )
            for said in feedback.chat_history
        ],
    )


def _alias(name: str) -> str:
    """Free of `_`, at which the client splits an id."""
    return hashlib.sha256(name.encode()).hexdigest()[:12]
