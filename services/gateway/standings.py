"""The leaderboard as the gateway serves it: in the order of `arena.leaderboard`, from the index."""

import asyncio
import sqlite3
import sys
from collections.abc import Callable, Iterator
from datetime import date, datetime
from functools import partial
from itertools import islice
from typing import TypeVar

from pydantic import BaseModel, Field, PositiveInt, RootModel
from pydantic_core import from_json, to_json

from modelyard.arena.board import board_of
from modelyard.arena.leaderboard import Row, row_of
from modelyard.schemas.record import Record, Status
from modelyard.services.gateway.aliases import Viewer, as_strangers_see
from modelyard.services.gateway.index import Columns, Index
from modelyard.services.gateway.long_json import LongJson
from modelyard.services.gateway.thumb_counts import COUNTS

Q = TypeVar("Q", bound=BaseModel)

_ANSWERS_KEPT = 8
_MOST_ON_A_BOARD = 500

_TABLE = """
CREATE TABLE standings (
    key TEXT PRIMARY KEY, ranking_group, pool, rating, battles, status, day,
    rated_as, developer_uid, public_key, reason, json, public_json
);
CREATE INDEX standings_in_order
    ON standings (pool, ranking_group, rating DESC, key, battles, status, day);
CREATE INDEX unrated ON standings (key, ranking_group, status, day) WHERE pool IS NULL;
CREATE INDEX unrated_in_public ON standings (public_key) WHERE pool IS NULL;
"""
_SELECTED = """
status = coalesce(:status, status) AND ranking_group = coalesce(:group, ranking_group)
AND day BETWEEN :first_day AND :last_day
"""
_POOLS = f"""
SELECT pool, ranking_group FROM standings WHERE pool IS NOT NULL AND {_SELECTED}
GROUP BY pool, ranking_group ORDER BY ranking_group, sum(battles) DESC, pool
"""
_OWNED = "(:sees_all OR developer_uid = :developer)"
_ROWS = f"""
SELECT rating, iif({_OWNED}, key, public_key), pool, reason, iif({_OWNED}, json, public_json),
{COUNTS.format("standings.rated_as")} FROM standings
"""
# The order of hidden ids would give their first letters away, so strangers get that of the aliases.
_POOL = f"""
{_ROWS} WHERE pool = :pool AND ranking_group = :group AND {_SELECTED} ORDER BY rating DESC, {{key}}
"""
_UNRATED = f"{_ROWS} INDEXED BY {{index}} WHERE pool IS NULL AND {_SELECTED} ORDER BY {{key}}"
_FOREMOST = f"""
{_ROWS} WHERE key IN (
    SELECT key FROM standings WHERE status = coalesce(:status, status)
    AND (:failed OR status != 'failed' AND (status != 'torndown' OR pool IS NOT NULL))
    ORDER BY status NOT IN ('pending', 'deployed'), rating DESC LIMIT {_MOST_ON_A_BOARD}
) ORDER BY 2
"""


class Selection(BaseModel, frozen=True):
    start_date: datetime | date | None = Field(None, description="Submitted on this day or later.")
    end_date: datetime | date | None = Field(None, description="Submitted on this day or earlier.")
    ranking_group: str | None = None
    status: Status | None = None
    limit: PositiveInt | None = Field(None, description="Only the first so many rows.")


class Listed(BaseModel, frozen=True):
    status: Status | None = None
    failed: bool = Field(False, description="Also the failed, and the torn down with no vote.")


class Standing(Row, frozen=True):
    """A row, with what Chaiverse's client reads besides."""

    thumbs_up: int
    thumbs_down: int
    timestamp: datetime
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
        self._answers: dict[tuple[BaseModel, Viewer], LongJson] = {}
        index.define(_TABLE)

    def note(self, submission_id: str, record: Record | None) -> None:
        self._index.put("standings", submission_id, _columns(record) if record else None)

    async def as_json(self, selection: Selection, viewer: Viewer) -> LongJson:
        return await self._shared(_leaderboard, selection, viewer)

    async def board(self, listed: Listed, viewer: Viewer) -> LongJson:
        return await self._shared(_board, listed, viewer)

    async def _shared(
        self, write: Callable[[Q, Viewer, sqlite3.Connection], LongJson], query: Q, viewer: Viewer
    ) -> LongJson:
        """Callers who wait together share one answer, and so do all until the next change."""
        wanted = self._index.changes
        async with self._working:  # so that other users of the index wait for one answer at most
            if self._changes < wanted or len(self._answers) > _ANSWERS_KEPT:
                self._changes, self._answers = self._index.changes, {}
            if (query, viewer) not in self._answers:
                self._answers[query, viewer] = await self._index.read(partial(write, query, viewer))
            return self._answers[query, viewer]


def _leaderboard(selection: Selection, viewer: Viewer, db: sqlite3.Connection) -> LongJson:
    most = min(selection.limit or sys.maxsize, sys.maxsize)
    return LongJson(islice(_ranked(selection, viewer, db), most))


def _board(listed: Listed, viewer: Viewer, db: sqlite3.Connection) -> LongJson:
    found = db.execute(_FOREMOST, dict(listed) | viewer._asdict())
    rows = [Row(**from_json(_standing(viewer, db, None, *stored))) for _, _, *stored in found]
    board = board_of(rows, failed=listed.failed)
    return LongJson((name, to_json(value)) for name, value in board)


def _ranked(
    wanted: Selection, viewer: Viewer, db: sqlite3.Connection
) -> Iterator[tuple[str, bytes]]:
    given = viewer._asdict() | {
        "status": wanted.status,
        "group": wanted.ranking_group,
        "first_day": (wanted.start_date or date.min).toordinal(),
        "last_day": (wanted.end_date or date.max).toordinal(),
    }
    order, index = ("key", "unrated") if viewer.sees_all else ("public_key", "unrated_in_public")
    for pool, group in db.execute(_POOLS, given):
        rank, above = 0, None
        rows = db.execute(_POOL.format(key=order), given | {"pool": pool, "group": group})
        for place, (rating, key, *stored) in enumerate(rows, 1):
            rank, above = rank if rating == above else place, rating
            yield key, _standing(viewer, db, rank, *stored)
    for _, key, *stored in db.execute(_UNRATED.format(key=order, index=index), given):
        yield key, _standing(viewer, db, None, *stored)


def _standing(
    viewer: Viewer,
    db: sqlite3.Connection,
    rank: int | None,
    pool: str | None,
    reason: str | None,
    json: bytes,
    up: int,
    down: int,
) -> bytes:
    """Joined as text, because parsing every row would take several times as long."""
    joined = {
        "rank": rank,
        "pool": viewer.id_for(pool, db) if pool else None,
        "retired_because": reason and viewer.text_for(reason, db),
        "thumbs_up": up,
        "thumbs_down": down,
    }
    return b"%s,%s" % (to_json(joined)[:-1], json[1:])


def _columns(record: Record) -> Columns:
    row, public = row_of(record), as_strangers_see(record)
    return {
        "ranking_group": record.ranking_group,
        "pool": None if record.rating is None else row.pool or "",
        "rating": row.celo_rating,
        "battles": row.num_battles,
        "status": record.status,
        "day": record.timestamp.toordinal(),
        "rated_as": record.rated_as,
        "developer_uid": record.developer_uid,
        "public_key": public.submission_id,
        "reason": row.retired_because,
        "json": _json(row, record),
        "public_json": _json(row_of(public), public),
    }


def _json(row: Row, record: Record) -> bytes:
    return to_json(
        row.model_dump(exclude={"rank", "pool", "retired_because"})
        | {
            "timestamp": record.timestamp,
            "reward_repo": record.reward_repo,
            "is_custom_reward": record.reward_repo is not None,
            "model_num_parameters": record.model_num_parameters,
        }
    )
