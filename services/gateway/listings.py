"""A line for each submission, to list and to search."""

import sqlite3
from datetime import datetime

from pydantic import BaseModel, Field, NonNegativeInt

from modelyard.arena.leaderboard import row_of
from modelyard.arena.setups import differences
from modelyard.schemas.record import Record, Status
from modelyard.services.gateway.index import Columns, Index
from modelyard.services.gateway.long_json import LongJson

_TABLE = """
CREATE TABLE listings (
    key TEXT PRIMARY KEY, developer_uid, time, status, sweep_id, device_seconds, words, summary
);
CREATE INDEX listings_by_time ON listings (time, key, developer_uid, status, sweep_id, words);
CREATE INDEX listings_by_developer ON listings (developer_uid, device_seconds);
"""
_OWNED = "FROM listings WHERE (:developer IS NULL OR developer_uid = :developer)"
_FOUND = (
    f"{_OWNED} AND status = coalesce(:status, status) AND instr(words, :search)"
    " AND (:sweep_id IS NULL OR sweep_id = :sweep_id)"
)


class Summary(BaseModel, from_attributes=True):
    submission_id: str
    model_name: str
    model_repo: str | None
    developer_uid: str | None
    timestamp: datetime
    status: Status
    stage: str | None
    celo_rating: float | None
    device_seconds: float
    sweep_id: str | None = None
    asleep: bool = False
    flags: tuple[str, ...] = ()
    run: str | None = Field(None, description="The training run that it is a checkpoint of.")
    setup: dict[str, str] = Field({}, description="Its sampling, scheme and so on, as text.")
    differs: str = Field("", description="What tells it from others of its model on this page.")
    steady_rating: float | None = None
    provisional: bool = False


class Cost(BaseModel):
    developer_uid: str | None
    submissions: int
    device_seconds: float = Field(description="Of all their submissions, torn down ones too.")


class Page(BaseModel):
    total: int
    submissions: list[Summary]


class Search(BaseModel):
    search: str = Field("", description="Part of the id, name, repo, developer, sweep or run.")
    status: Status | None = None
    sweep_id: str | None = Field(None, description="Only this sweep's members.")
    offset: NonNegativeInt = 0
    limit: int = Field(100, ge=1, le=1000)


class Listings:
    """Where a developer may be None, that means everyone."""

    def __init__(self, index: Index) -> None:
        self._index = index
        index.define(_TABLE)

    def note(self, submission_id: str, record: Record | None) -> None:
        self._index.put("listings", submission_id, _columns(record) if record else None)

    async def statuses(self, developer: str | None) -> LongJson:
        def write(db: sqlite3.Connection) -> LongJson:
            rows = db.execute(
                f"SELECT key, status {_OWNED} ORDER BY time", {"developer": developer}
            )
            return LongJson((key, b'"%s"' % status.encode()) for key, status in rows)

        return await self._index.read(write)

    async def search(self, developer: str | None, query: Search) -> Page:
        """The newest first."""
        given = dict(query, developer=developer, search=query.search.lower())

        def page(db: sqlite3.Connection) -> Page:
            [total] = db.execute(f"SELECT count(*) {_FOUND}", given).fetchone()
            rows = db.execute(
                f"SELECT summary {_FOUND} ORDER BY time DESC, key DESC LIMIT :limit OFFSET :offset",
                given | {"offset": min(query.offset, total)},  # SQLite's integers have 64 bits
            )
            summaries = [Summary.model_validate_json(summary) for [summary] in rows]
            differs = differences(summaries)
            for summary in summaries:
                summary.differs = differs[summary.submission_id]
            return Page(total=total, submissions=summaries)

        return await self._index.read(page)

    async def costs(self, developer: str | None) -> list[Cost]:
        """The highest first."""
        whose = "" if developer is None else "WHERE developer_uid = :developer"
        query = (
            "SELECT developer_uid, count(*), round(total(device_seconds), 3) AS spent "
            f"FROM listings {whose} GROUP BY developer_uid ORDER BY spent DESC, developer_uid"
        )
        rows = await self._index.read(
            lambda db: db.execute(query, {"developer": developer}).fetchall()
        )
        return [Cost(developer_uid=who, submissions=n, device_seconds=s) for who, n, s in rows]


def _columns(record: Record) -> Columns:
    words = (record.submission_id, record.model_name, record.model_repo, record.developer_uid)
    sweep_id, summary = record.submission.sweep_id, Summary.model_validate(record)
    summary.sweep_id, summary.asleep = sweep_id, record.is_asleep
    summary.run = record.submission.training.run if record.submission.training else None
    row = row_of(record)
    summary.steady_rating, summary.provisional = row.steady_rating, bool(row.provisional)
    summary.setup = row.setup
    return {
        "developer_uid": record.developer_uid,
        "time": record.timestamp.timestamp(),
        "status": record.status,
        "sweep_id": sweep_id,
        "device_seconds": record.device_seconds,
        "words": "\n".join(filter(None, (*words, sweep_id, summary.run))).lower(),
        "summary": summary.model_dump_json(),
    }
