"""The conversations that the stress check sends."""

import json
from importlib.resources import files

from modelyard.schemas.prompting import Conversation, Message

_DATA = json.loads(files(__package__).joinpath("stress_conversations.json").read_bytes())
_CHARACTERS_PER_TOKEN = 6  # more than any tokenizer needs, so that the prompt is surely full

ROUND_LENGTH = len(_DATA["conversations"])


def conversation(number: int, max_input_tokens: int) -> Conversation:
    """The conversations in rotation, each time with another opening, to defeat a prefix cache."""
    script = _DATA["conversations"][number % ROUND_LENGTH]
    user_name = _DATA["user_names"][number % len(_DATA["user_names"])]
    messages: list[str] = script["messages"]
    if script.get("fills_input"):
        earlier = messages[:-1]
        repeats = max_input_tokens * _CHARACTERS_PER_TOKEN // sum(map(len, earlier))
        messages = earlier * repeats + messages
    senders = ("user", script["bot_name"])
    return Conversation(
        memory=f"Chat {number}. {script['memory']}",
        prompt=script["prompt"],
        chat_history=[
            Message(sender=senders[at % 2], message=text) for at, text in enumerate(messages)
        ],
        bot_name=script["bot_name"],
        user_name=user_name,
    )
