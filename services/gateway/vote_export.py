"""Votes as lines of a file, for the gateway and for a client that has none."""

import contextlib
from collections.abc import AsyncGenerator

from modelyard.arena.export import CSV_HEADER, csv_line, json_line
from modelyard.schemas.arena import VoteFormat
from modelyard.state import State
from modelyard.state.votes import Votes


async def exported_votes(state: State, form: VoteFormat) -> AsyncGenerator[str]:
    header, line = (CSV_HEADER, csv_line) if form == "csv" else ("", json_line)
    yield header
    async with contextlib.aclosing((await Votes.open(state.link)).read()) as counted:
        async for _, vote in counted:
            yield line(vote)
