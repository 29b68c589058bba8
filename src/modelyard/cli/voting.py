"""Blind voting in the terminal."""

import asyncio
import os
import select
import sys
import textwrap

from modelyard.cli.output import say
from modelyard.client import Client
from modelyard.errors import PermanentError
from modelyard.schemas.comparison import Ballot, Choice, Comparison

_CHOICES: dict[str, Choice] = {"1": "first", "2": "second", "t": "tie"}
_ENOUGH = "q"
_ASKING = "Which is better? 1, 2, t for a tie, or q to end with the votes so far:"
_LOOK_SECONDS = 0.1


async def vote_until_done(client: Client, comparison: Comparison) -> None:
    """Until nothing is left to ask, or the voter has had enough."""
    name = comparison.comparison_id
    asked = await client.ballot(name)
    if asked.ballot is None and comparison.is_over:
        say(f"{name} has nothing to vote on.")
    if asked.ballot and asked.keeps_text:
        say("The operator keeps what you vote on, with your vote, as training data.")
    while asked.ballot or not (await client.comparison(name)).is_over:
        if asked.ballot is None:
            await asyncio.sleep(_LOOK_SECONDS)
            asked = await client.ballot(name)
        elif (key := await _key(asked.ballot, asked.votes + 1)) in _CHOICES:
            asked = await client.vote(name, asked.ballot.ballot_id, _CHOICES[key])
        elif key == _ENOUGH or comparison.is_over:
            await client.conclude_comparison(name)
            return
        else:
            cure = f"Vote in the console, or with `modelyard comparisons {name}`."
            raise PermanentError("needs_votes", f"The input ended, and {name} waits. {cure}")


async def _key(ballot: Ballot, number: int) -> str:
    """Empty at the end of input."""
    say(f"\nVote {number}")
    turns = [(said["role"], said["content"]) for said in ballot.messages if said.get("content")]
    for heading, text in [*turns, ("reply 1", ballot.first), ("reply 2", ballot.second)]:
        # With a margin on every line, no reply can pass for a heading.
        say(f"\n{heading}\n{textwrap.indent(text, '  | ', lambda _: True)}")
    while True:
        say(f"\n{_ASKING}")
        line = await _typed_line()
        if (key := line.strip().lower()) in (*_CHOICES, _ENOUGH) or not line:
            return key


async def _typed_line() -> str:
    """Empty at the end of input. A thread would hold up Ctrl-C until the next Enter."""
    line = b""
    while not line.endswith(b"\n"):
        if not select.select([sys.stdin], [], [], 0)[0]:
            await asyncio.sleep(_LOOK_SECONDS / 2)
        elif byte := os.read(sys.stdin.fileno(), 1):
            line += byte
        else:
            break
    return line.decode(errors="replace")
