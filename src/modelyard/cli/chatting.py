"""`chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard.cli import options
from modelyard.cli.output import say, show, show_json
from modelyard.errors import PermanentError

if TYPE_CHECKING:
    from modelyard.client import SyncClient


def chat(
    submission_id: options.Id,
    message: Annotated[
        str | None, typer.Argument(help="Left out, each line of stdin is a message.")
    ] = None,
    memory: Annotated[str, typer.Option(help="The bot's persona.")] = "",
    prompt: Annotated[str, typer.Option(help="The scene.")] = "",
    bot_name: Annotated[str, typer.Option(help="What the templates call the bot.")] = "Bot",
    user_name: Annotated[str, typer.Option(help="What the templates call you.")] = "You",
    as_json: options.Json = False,
) -> None:
    """Get one reply from a deployed model, or hold a conversation with it."""
    from modelyard.client import SyncClient
    from modelyard.schemas.prompting import Conversation, Message

    history: list[Message] = []
    noted: set[str] = set()
    with SyncClient() as client:
        _wait_while_pending(client, submission_id)
        model_name = client.ready(submission_id)  # which refuses before anything is typed
        for text in _typed_messages() if message is None else [message]:
            history.append(Message(sender="user", message=text))
            conversation = Conversation(
                memory=memory,
                prompt=prompt,
                chat_history=history,
                bot_name=bot_name,
                user_name=user_name,
            )
            reply = client.chat(submission_id, conversation)
            history.append(Message(sender="bot", message=reply.text))
            for note in filter(None, [*reply.notes, reply.ranking_note]):
                if note not in noted:
                    noted.add(note)
                    say(note)
            if as_json:
                answer = {
                    "model_name": model_name,
                    "model_input": reply.prompt.text,
                    "model_output": reply.text,
                    "reward_input": reply.reward_input,
                    "ranked_by": reply.ranked_by,
                    "ranking_note": reply.ranking_note,
                    "reasoning": reply.candidates[0].reasoning,
                    "notes": reply.notes,
                }
                show_json(answer, one_line=message is None)
            else:
                show(reply.text)


def _wait_while_pending(client: "SyncClient", submission_id: str) -> None:
    """A comparison names its winner before that has had its stress check."""
    with contextlib.suppress(PermanentError):  # a voter sees no record, and `ready` tells the rest
        if client.status(submission_id).status == "pending":
            say(f"Waiting for {submission_id} to be deployed.")
            client.wait(submission_id)


def _typed_messages() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        say("Type a message and press Enter. Ctrl-D ends the conversation.")
    while True:
        if interactive:
            sys.stderr.write("> ")
            sys.stderr.flush()
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
