"""Votes as lines of a file, for the gateway and for a client that has none."""

import contextlib
import json
from collections import Counter
from collections.abc import AsyncGenerator

from modelyard.arena.export import CSV_HEADER, csv_line, json_line
from modelyard.schemas.arena import NOTE, Vote, VoteFormat
from modelyard.services.gateway.training_rows import Row, dpo_rows, kto_rows
from modelyard.state import State
from modelyard.state.editions import Editions
from modelyard.state.votes import Votes

_NAMED_AT_ONCE = 1000
_NO_ROWS = (
    "There is nothing to train on yet. Rows come only from {} given while the gateway runs with "
    "the setting keep_battle_text, which is off by default."
)


def exported_votes(state: State, form: VoteFormat, *, notes: bool = True) -> AsyncGenerator[str]:
    """With `notes`, rows to train on are followed by lines that say what was left out."""
    if form == "dpo":
        return _training_lines(dpo_rows(state.link), "votes", notes)
    if form == "kto":
        return _training_lines(kto_rows(state.link), "thumbs", notes)
    return _vote_lines(state, form)


async def _vote_lines(state: State, form: VoteFormat) -> AsyncGenerator[str]:
    header, line = (CSV_HEADER, csv_line) if form == "csv" else ("", json_line)
    yield header
    editions, batch = Editions(state.records, state.events), list[Vote]()
    async with contextlib.aclosing((await Votes.open(state.link)).read()) as counted:
        async for _, vote in counted:
            if len(batch) >= _NAMED_AT_ONCE:
                for named in await editions.named_in(batch):
                    yield line(named)
                batch = []
            batch.append(vote)
    for named in await editions.named_in(batch):
        yield line(named)


async def _training_lines(
    rows: AsyncGenerator[Row], source: str, notes: bool
) -> AsyncGenerator[str]:
    left_out, is_empty = Counter[str](), True
    async with contextlib.aclosing(rows):
        async for row in rows:
            if isinstance(row, str):
                left_out[row] += 1
            else:
                is_empty = False
                yield json.dumps(row) + "\n"
    if notes:
        for what, count in left_out.items():
            yield f"{NOTE}Left out {what}: {count:,}.\n"
        if is_empty:
            yield f"{NOTE}{_NO_ROWS.format(source)}\n"
