"""The leaderboard as the gateway serves it: in the order of `arena.leaderboard`, from the index."""

import asyncio
import sqlite3
import sys
from collections.abc import Iterator
from datetime import date, datetime
from functools import partial
from itertools import islice

from pydantic import BaseModel, Field, PositiveInt, RootModel
from pydantic_core import to_json

from modelyard.arena.leaderboard import Row, row_of
from modelyard.schemas.record import Record, Status
from modelyard.schemas.source import is_folder
from modelyard.services.gateway.index import Columns, Index
from modelyard.services.gateway.long_json import LongJson
from modelyard.services.gateway.thumb_counts import COUNTS

_ANSWERS_KEPT = 8

_TABLE = """
CREATE TABLE standings (
    key TEXT PRIMARY KEY, ranking_group, pool, rating, battles, status, day, json
);
CREATE INDEX standings_in_order
    ON standings (pool, ranking_group, rating DESC, key, battles, status, day);
CREATE INDEX unrated ON standings (key, ranking_group, status, day) WHERE pool IS NULL;
"""
_SELECTED = """
status = coalesce(:status, status) AND ranking_group = coalesce(:group, ranking_group)
AND day BETWEEN :first_day AND :last_day
"""
_POOLS = f"""
SELECT pool, ranking_group FROM standings WHERE pool IS NOT NULL AND {_SELECTED}
GROUP BY pool, ranking_group ORDER BY ranking_group, sum(battles) DESC, pool
"""
_ROWS = f"SELECT key, rating, json, {COUNTS.format('standings.key')} FROM standings"
_POOL = f"""
{_ROWS} WHERE pool = :pool AND ranking_group = :group AND {_SELECTED} ORDER BY rating DESC, key
"""
_UNRATED = f"{_ROWS} INDEXED BY unrated WHERE pool IS NULL AND {_SELECTED} ORDER BY key"


class Selection(BaseModel, frozen=True):
    start_date: datetime | date | None = Field(None, description="Submitted on this day or later.")
    end_date: datetime | date | None = Field(None, description="Submitted on this day or earlier.")
    ranking_group: str | None = None
    status: Status | None = None
    limit: PositiveInt | None = Field(None, description="Only the first so many rows.")


class Standing(Row, frozen=True):
    """A row, with what Chaiverse's client reads besides."""

    thumbs_up: int
    thumbs_down: int
    timestamp: datetime
    developer_uid: str | None
    reward_repo: str | None
    is_custom_reward: bool
    model_num_parameters: int | None


class Leaderboard(RootModel[dict[str, Standing]]):
    """By submission id: pool by pool, the best first, and then the unrated."""


class Standings:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._working = asyncio.Lock()
        self._changes = 0
        self._answers: dict[Selection, LongJson] = {}
        index.define(_TABLE)

    def note(self, submission_id: str, record: Record | None) -> None:
        self._index.put("standings", submission_id, _columns(record) if record else None)

    async def as_json(self, selection: Selection) -> LongJson:
        """Callers who wait together share one answer, and so do all until the next change."""
        wanted = self._index.changes
        async with self._working:  # so that other users of the index wait for one answer at most
            if self._changes < wanted or len(self._answers) > _ANSWERS_KEPT:
                self._changes, self._answers = self._index.changes, {}
            if selection not in self._answers:
                self._answers[selection] = await self._index.read(partial(_answer, selection))
            return self._answers[selection]


def _answer(selection: Selection, db: sqlite3.Connection) -> LongJson:
    return LongJson(
        islice(_ranked(selection, db), min(selection.limit or sys.maxsize, sys.maxsize))
    )


def _ranked(wanted: Selection, db: sqlite3.Connection) -> Iterator[tuple[str, bytes]]:
    given = {
        "status": wanted.status,
        "group": wanted.ranking_group,
        "first_day": (wanted.start_date or date.min).toordinal(),
        "last_day": (wanted.end_date or date.max).toordinal(),
    }
    for pool, group in db.execute(_POOLS, given):
        rank, above = 0, None
        rows = db.execute(_POOL, given | {"pool": pool, "group": group})
        for place, (key, rating, *stored) in enumerate(rows, 1):
            rank, above = rank if rating == above else place, rating
            yield key, _standing(rank, *stored)
    for key, _, *stored in db.execute(_UNRATED, given):
        yield key, _standing(None, *stored)


def _standing(rank: int | None, json: bytes, up: int, down: int) -> bytes:
    """Joined as text, because parsing every row would take several times as long."""
    return b'{"rank":%s,%s,"thumbs_up":%d,"thumbs_down":%d}' % (to_json(rank), json[1:-1], up, down)


def _columns(record: Record) -> Columns:
    row = row_of(record)
    fields = row.model_dump(exclude={"rank"}) | {
        "timestamp": record.timestamp,
        "developer_uid": record.developer_uid,
        "model_repo": _without_path(record.model_repo),
        "reward_repo": _without_path(record.reward_repo),
        "is_custom_reward": record.reward_repo is not None,
        "model_num_parameters": record.model_num_parameters,
    }
    return {
        "ranking_group": record.ranking_group,
        "pool": None if record.rating is None else row.pool or "",
        "rating": row.celo_rating,
        "battles": row.num_battles,
        "status": record.status,
        "day": record.timestamp.toordinal(),
        "json": to_json(fields),
    }


def _without_path(model: str | None) -> str | None:
    """Any key reads the leaderboard, and the server's paths are the operator's business."""
    return f"./{model.rpartition('/')[2]}" if model and is_folder(model) else model
