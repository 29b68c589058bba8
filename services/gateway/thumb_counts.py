"""How many thumbs up and down each model has, as far as the mirror has come."""

from pydantic import BaseModel

from modelyard.services.gateway.index import Index
from modelyard.state.feedback import Thumb, Thumbs, submission_of

_TABLE = """
CREATE TABLE thumbs (key TEXT PRIMARY KEY, submission_id, up) WITHOUT ROWID;
CREATE INDEX thumbs_by_submission ON thumbs (submission_id, up);
"""
COUNTS = """
(SELECT count(*) FROM thumbs WHERE submission_id = {0} AND up = 1),
(SELECT count(*) FROM thumbs WHERE submission_id = {0} AND up = 0)
"""
"""Two columns of a query, up and down, once a record's `rated_as` is put in."""


class Counts(BaseModel):
    thumbs_up: int
    thumbs_down: int


class ThumbCounts:
    def __init__(self, thumbs: Thumbs, index: Index) -> None:
        self.mirror = thumbs.mirror(self._note, index.write_if_due)
        self._index = index
        index.define(_TABLE)

    async def current(self, rated_as: str) -> Counts:
        await self.mirror.catch_up()
        select, given = f"SELECT {COUNTS.format(':id')}", {"id": rated_as}
        up, down = await self._index.read(lambda db: db.execute(select, given).fetchone())
        return Counts(thumbs_up=up, thumbs_down=down)

    def _note(self, key: str, thumb: Thumb | None) -> None:
        about = (thumb and thumb.edition) or submission_of(key)
        self._index.put("thumbs", key, {"submission_id": about, "up": thumb.up} if thumb else None)
