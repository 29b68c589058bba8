"""The leaderboard as the gateway serves it, worked out once for each change."""

import asyncio
from datetime import date, datetime

from pydantic import BaseModel, Field, PositiveInt, RootModel
from pydantic_core import to_json

from modelyard.arena.leaderboard import Row, ranked
from modelyard.bus.feedback import Thumbs
from modelyard.schemas.record import Status
from modelyard.schemas.source import is_folder
from modelyard.services.gateway.catalog import Catalog, Listing
from modelyard.threads import off_loop

_ANSWERS_KEPT = 8


class Selection(BaseModel, frozen=True):
    start_date: datetime | date | None = Field(None, description="Submitted on this day or later.")
    end_date: datetime | date | None = Field(None, description="Submitted on this day or earlier.")
    ranking_group: str | None = None
    status: Status | None = None
    limit: PositiveInt | None = Field(None, description="Only the first so many rows.")

    def takes(self, listing: Listing) -> bool:
        day = listing.timestamp.date()
        return (
            self.status in (None, listing.status)
            and self.ranking_group in (None, listing.row.ranking_group)
            and (self.start_date is None or _day(self.start_date) <= day)
            and (self.end_date is None or day <= _day(self.end_date))
        )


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
    def __init__(self, catalog: Catalog, thumbs: Thumbs) -> None:
        self._catalog = catalog
        self._thumbs = thumbs
        self._working = asyncio.Lock()
        self._revisions = (0, 0)
        self._answers: dict[Selection, bytes] = {}

    async def as_json(self, selection: Selection) -> bytes:
        await self._catalog.mirror.catch_up()
        await self._thumbs.mirror.catch_up()
        wanted = self._now()
        async with self._working:
            if self._revisions < wanted or len(self._answers) > _ANSWERS_KEPT:
                self._revisions, self._answers = self._now(), {}
            if selection not in self._answers:
                listings = dict(self._catalog.listings)
                self._answers[selection] = await off_loop(lambda: self._write(listings, selection))
            return self._answers[selection]

    def _now(self) -> tuple[int, int]:
        return self._catalog.mirror.revision, self._thumbs.mirror.revision

    def _write(self, listings: dict[str, Listing], selection: Selection) -> bytes:
        rows = ranked(each.row for each in listings.values() if selection.takes(each))[
            : selection.limit
        ]
        # Row by row, because one call for all would hold the interpreter, and so the event loop.
        members = (
            b'"%s":%s' % (row.submission_id.encode(), self._row(row, listings[row.submission_id]))
            for row in rows
        )
        return b"{%s}" % b",".join(members)

    def _row(self, row: Row, listing: Listing) -> bytes:
        return to_json(
            vars(row)
            | self._thumbs.counts(listing.submission_id)
            | {
                "timestamp": listing.timestamp,
                "developer_uid": listing.developer_uid,
                "model_repo": _without_path(row.model_repo),
                "reward_repo": _without_path(listing.reward_repo),
                "is_custom_reward": listing.reward_repo is not None,
                "model_num_parameters": listing.model_num_parameters,
            }
        )


def _without_path(model: str | None) -> str | None:
    """Any key reads the leaderboard, and the server's paths are the operator's business."""
    return f"./{model.rpartition('/')[2]}" if model and is_folder(model) else model


def _day(moment: datetime | date) -> date:
    return moment.date() if isinstance(moment, datetime) else moment
