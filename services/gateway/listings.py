"""A line for each submission, to list and to search."""

import sqlite3
from datetime import datetime

from pydantic import BaseModel, Field, NonNegativeInt

from modelyard.schemas.record import Record, Status
from modelyard.services.gateway.index import Columns, Index
from modelyard.services.gateway.long_json import LongJson

_TABLE = """
CREATE TABLE listings (key TEXT PRIMARY KEY, developer_uid, time, status, words, summary);
CREATE INDEX listings_by_time ON listings (time, key, developer_uid, status, words);
"""
_OWNED = "FROM listings WHERE (:developer IS NULL OR developer_uid = :developer)"
_FOUND = f"{_OWNED} AND status = coalesce(:status, status) AND instr(words, :search)"


class Summary(BaseModel, from_attributes=True):
    submission_id: str
    model_name: str
    model_repo: str | None
    developer_uid: str | None
    timestamp: datetime
    status: Status
    stage: str | None
    celo_rating: float | None


class Page(BaseModel):
    total: int
    submissions: list[Summary]


class Search(BaseModel):
    search: str = Field("", description="Part of the id, name, repo or developer, in any case.")
    status: Status | None = None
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
            return Page(total=total, submissions=summaries)

        return await self._index.read(page)


def _columns(record: Record) -> Columns:
    words = (record.submission_id, record.model_name, record.model_repo, record.developer_uid)
    return {
        "developer_uid": record.developer_uid,
        "time": record.timestamp.timestamp(),
        "status": record.status,
        "words": "\n".join(filter(None, words)).lower(),
        "summary": Summary.model_validate(record).model_dump_json(),
    }
