"""Chatting in Chaiverse's and KServe's shapes."""

from operator import not_

from pydantic import BaseModel, Field, RootModel, field_validator

from modelyard.inference.chat import Reply
from modelyard.schemas.prompting import MOST_MESSAGES, Conversation, Message
from modelyard.schemas.record import Record
from modelyard.services.gateway.calls import Call
from modelyard.system.tasks import together

MOST_PROMPTS = 32


class ChatBody(Conversation, frozen=True, extra="forbid"):
    chat_history: list[Message] = Field([], max_length=MOST_MESSAGES)


class ChatReply(BaseModel):
    model_input: str
    model_output: str
    reward_input: str | None
    model_name: str
    ranking_note: str | None = Field(description="Why a reward model did not pick the reply.")
    reasoning: str = Field("", exclude_if=not_, description="What a thinking model wrote first.")
    notes: list[str] = Field([], exclude_if=not_, description="What was cut or left out.")


class Instances(BaseModel):
    instances: list[ChatBody] = Field(
        min_length=1, max_length=MOST_PROMPTS, description="Each a conversation, or one message."
    )

    @field_validator("instances", mode="before", json_schema_input_type=list[ChatBody | str])
    @classmethod
    def _text_is_a_message(cls, instances: object) -> object:
        if not isinstance(instances, list):
            return instances
        return [
            {"chat_history": [{"sender": "user", "message": each}]} if type(each) is str else each
            for each in instances
        ]


class Predictions(BaseModel):
    predictions: list[ChatReply]


class WholeReply(RootModel[Reply]):
    """The prompt, and every sample, the best first."""


async def chat(call: Call, body: ChatBody) -> ChatReply:
    """A deployed model's reply, by its own formatter and parameters."""
    return await _reply(call, await call.for_chat(call.submission_id), body)


async def reply(call: Call, body: ChatBody) -> WholeReply:
    """The same reply, with every sample and how they were ranked."""
    record = await call.for_chat(call.submission_id)
    return WholeReply(await _heard(call, record, body))


async def predict(call: Call, body: Instances) -> Predictions:
    """A reply to each instance, by KServe's V1 protocol."""
    record = await call.for_chat(call.submission_id)
    replies = await together(_reply(call, record, instance) for instance in body.instances)
    return Predictions(predictions=replies)


async def _heard(call: Call, record: Record, conversation: Conversation) -> Reply:
    return call.hears(record, await (await call.gateway.models.acquire(record)).reply(conversation))


async def _reply(call: Call, record: Record, conversation: Conversation) -> ChatReply:
    reply = await _heard(call, record, conversation)
    return ChatReply(
        model_input=reply.prompt.text,
        model_output=reply.text,
        reward_input=reply.reward_input,
        model_name=call.sees(record).model_name,
        ranking_note=reply.ranking_note,
        reasoning=reply.candidates[0].reasoning,
        notes=reply.notes,
    )
