"""The leaderboard as the gateway serves it: in the order of `arena.leaderboard`, from the index."""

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
from modelyard.services.gateway.long_json import LongJson, long_json
from modelyard.services.gateway.thumb_counts import count_thumbs

_ANSWERS_KEPT = 8

_TABLE = """
CREATE TABLE standings (
    key TEXT PRIMARY KEY, ranking_group, pool, rating, battles, status, day, json
);
CREATE INDEX standings_in_order
    ON standings (pool, ranking_group, rating DESC, key, battles, status, day);
"""
_SELECTED = """
FROM standings
WHERE status = coalesce(:status, status) AND ranking_group = coalesce(:group, ranking_group)
    AND day BETWEEN :first_day AND :last_day
"""
_POOLS = f"""
SELECT pool, ranking_group {_SELECTED} AND pool IS NOT NULL
GROUP BY pool, ranking_group ORDER BY ranking_group, sum(battles) DESC, pool
"""
_POOL = f"""
SELECT key, rating, json {_SELECTED} AND pool = :pool AND ranking_group = :group
ORDER BY rating DESC, key
"""
_UNRATED = f"SELECT key, json {_SELECTED} AND pool IS NULL ORDER BY key"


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
        self._changes = 0
        self._answers: dict[Selection, bytes] = {}
        index.define(_TABLE)

    def note(self, submission_id: str, record: Record | None) -> None:
        self._index.put("standings", submission_id, _columns(record) if record else None)

    async def as_json(self, selection: Selection) -> LongJson:
        return await self._index.read(partial(self._answer, selection))

    def _answer(self, selection: Selection, db: sqlite3.Connection) -> LongJson:
        """A short answer is worked out once for each change, however many consoles poll for it."""
        if self._changes != db.total_changes or len(self._answers) > _ANSWERS_KEPT:
            self._changes, self._answers = db.total_changes, {}
        if known := self._answers.get(selection):
            return known
        rows = islice(_ranked(db, selection), min(selection.limit or sys.maxsize, sys.maxsize))
        answer = long_json((key, _standing(db, key, rank, json)) for key, rank, json in rows)
        if isinstance(answer, bytes):
            self._answers[selection] = answer
        return answer


def _ranked(db: sqlite3.Connection, wanted: Selection) -> Iterator[tuple[str, int | None, bytes]]:
    given = {
        "status": wanted.status,
        "group": wanted.ranking_group,
        "first_day": (wanted.start_date or date.min).toordinal(),
        "last_day": (wanted.end_date or date.max).toordinal(),
    }
    for pool, group in db.execute(_POOLS, given):
        rank, above = 0, None
        rows = db.execute(_POOL, given | {"pool": pool, "group": group})
        for place, (key, rating, json) in enumerate(rows, 1):
            rank, above = rank if rating == above else place, rating
            yield key, rank, json
    for key, json in db.execute(_UNRATED, given):
        yield key, None, json


def _standing(db: sqlite3.Connection, key: str, rank: int | None, json: bytes) -> bytes:
    """Joined as text, because parsing every row would take several times as long."""
    members = (to_json(rank), json[1:-1], *count_thumbs(key, db))
    return b'{"rank":%s,%s,"thumbs_up":%d,"thumbs_down":%d}' % members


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
