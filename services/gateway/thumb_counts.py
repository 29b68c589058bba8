"""How many thumbs up and down each model has, as far as the mirror has come."""

import sqlite3
from functools import partial

from pydantic import BaseModel

from modelyard.bus.feedback import Thumb, Thumbs, submission_of
from modelyard.services.gateway.index import Index

_TABLE = """
CREATE TABLE thumbs (key TEXT PRIMARY KEY, submission_id, up) WITHOUT ROWID;
CREATE INDEX thumbs_by_submission ON thumbs (submission_id, up);
"""


class Counts(BaseModel):
    thumbs_up: int
    thumbs_down: int


class ThumbCounts:
    def __init__(self, thumbs: Thumbs, index: Index) -> None:
        self.mirror = thumbs.mirror(self._note, index.make_room)
        self._index = index
        index.define(_TABLE)

    async def current(self, submission_id: str) -> Counts:
        await self.mirror.catch_up()
        up, down = await self._index.read(partial(count_thumbs, submission_id))
        return Counts(thumbs_up=up, thumbs_down=down)

    def _note(self, key: str, thumb: Thumb | None) -> None:
        about = submission_of(key)
        self._index.put("thumbs", key, {"submission_id": about, "up": thumb.up} if thumb else None)


def count_thumbs(submission_id: str, db: sqlite3.Connection) -> tuple[int, int]:
    """Up, and down."""
    select = "SELECT total(up), count(*) FROM thumbs WHERE submission_id = ?"
    up, both = db.execute(select, [submission_id]).fetchone()
    return int(up), both - int(up)
