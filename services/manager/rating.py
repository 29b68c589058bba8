"""Keeps the ratings on the records in step with the votes.

Every replica reads the same votes in the same order, and corrects any record that differs from
its own fit, unless that record comes from later votes. So replicas need no leader.
"""

import asyncio
import contextlib
import heapq
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn

import structlog
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from modelyard.arena.ratings import Method, Ratings, rate
from modelyard.arena.tally import Tally
from modelyard.errors import BlockedError
from modelyard.schemas.arena import Rating, Vote
from modelyard.schemas.editions import submission_of
from modelyard.schemas.record import Record
from modelyard.schemas.stages import Rated
from modelyard.services.manager.roster import Roster
from modelyard.state.records import Records
from modelyard.state.votes import Votes
from modelyard.system.threads import off_loop

ROUND_SECONDS = 0.2
VOTES_BETWEEN_SUMMARIES = 10_000

_MOST_UNREAD = 10_000
_WRITES_A_ROUND = 100
_VISIBLE_POINTS = 0.1
_VISIBLE_POINTS_WHEN_RETIRED = 0.5


@dataclass(frozen=True)
class Fit:
    last_vote: int
    tally: Tally
    ratings: Ratings
    """As in the tally, by the names of editions."""


class _Shown(NamedTuple):
    """Enough of the rating on a record to tell whether it must be written again."""

    last_vote: int
    battles: int
    pool: str
    ends: tuple[float, ...]


_LEFT_ALONE = _Shown(sys.maxsize, 0, "", ())
"""For a record in a later format, as for one that is rated from later votes."""


class Rater:
    def __init__(self, votes: Votes, records: Records, roster: Roster, method: Method) -> None:
        self._votes = votes
        self._records = records
        self._roster = roster
        self._method = method
        self._threads = ThreadpoolController()
        self._tally = Tally()
        self._tallied = self._summarised = 0
        self._unread: list[tuple[int, Vote]] = []
        self._room = asyncio.Event()
        self._shown: dict[str, _Shown] = {}
        self._outdated: set[str] = set()
        self._later_editions: dict[str, str] = {}
        self._untraced: set[str] = set()
        self._fitted_by = method
        self._fit_again_at = 0.0
        self._caught_up = False
        self.fit: Fit | None = None
        """None until all the votes from before this replica started have been read."""

    async def follow(self) -> NoReturn:
        while True:
            try:
                await self._follow()
            except BlockedError as error:  # to pass a vote over would falsify the ratings
                structlog.get_logger().warning("Rating has stopped.", reason=error.message)
                await asyncio.Event().wait()

    async def _follow(self) -> NoReturn:
        if summary := await self._votes.load_summary():
            tally = await off_loop(partial(Tally.from_bytes, summary[1]))
            # Release 0.1.0 added up all of a submission's editions.
            if not await self._roster.editions.later_ones(tally.generations.items()):
                self._tally, self._tallied, self._summarised = tally, summary[0], summary[0]
        after = self._tallied
        while True:
            reading = self._votes.read(after=after, follow=self._caught_up)
            async with contextlib.aclosing(reading) as votes:
                async for after, vote in votes:
                    self._unread.append((after, vote))
                    if len(self._unread) >= _MOST_UNREAD:
                        self._room.clear()
                        await self._room.wait()
            self._caught_up = True

    def note(self, submission_id: str, record: Record | None) -> None:
        self._shown.pop(submission_id, None)
        if record is None:
            self._shown[submission_id] = _LEFT_ALONE
        elif (rating := record.rating) is not None:
            pool = sys.intern(rating.pool or "")
            shown = _Shown(rating.last_vote, rating.num_battles, pool, _ends(rating))
            self._shown[submission_id] = shown
            if record.has_untraced_editions:
                self._untraced.add(submission_id)
        self._later_editions.pop(submission_id, None)
        if record is not None and record.rated_as != submission_id:
            self._later_editions[submission_id] = record.rated_as
        if self._is_outdated(submission_id):
            self._outdated.add(submission_id)
        else:
            self._outdated.discard(submission_id)

    async def update(self) -> None:
        """Take in the new votes, and write the ratings that have visibly changed."""
        caught_up = self._caught_up
        if untraced := set(self._untraced):
            await self._roster.editions.traced(untraced)
            self._untraced -= untraced
        if unread := self._unread[:]:
            votes = await self._roster.editions.named_in([vote for _, vote in unread])
            self._tally = await off_loop(partial(self._tally.with_votes, votes))
            self._tallied = unread[-1][0]
            del self._unread[: len(unread)]
            self._room.set()
        behind = self.fit is None or self.fit.last_vote < self._tallied
        behind |= self._anchored != self._fitted_by
        if caught_up and behind and time.monotonic() >= self._fit_again_at:
            await self._refit()
        await self._write()
        if caught_up and self._tallied - self._summarised >= VOTES_BETWEEN_SUMMARIES:
            await self._votes.save_summary(self._tallied, await off_loop(self._tally.as_bytes))
            self._summarised = self._tallied

    async def _refit(self) -> None:
        began = time.monotonic()
        method = self._anchored
        previous = self.fit.ratings if self.fit and method == self._fitted_by else None
        ratings = await off_loop(partial(self._rate, self._tally, method, previous))
        self.fit, self._fitted_by = Fit(self._tallied, self._tally, ratings), method
        # `note` goes on adding to the set meanwhile, so it is not replaced.
        outdated = await off_loop(
            lambda: list(filter(self._is_outdated, map(submission_of, ratings)))
        )
        self._outdated.update(outdated)
        ended = time.monotonic()
        self._fit_again_at = ended + (ended - began) / 2  # so a flood of votes leaves time over

    @property
    def _anchored(self) -> Method:
        return replace(self._method, anchor=self._method.anchor and self._name(self._method.anchor))

    def _name(self, submission_id: str) -> str:
        return self._later_editions.get(submission_id, submission_id)

    def _rate(self, tally: Tally, method: Method, previous: Ratings | None) -> Ratings:
        # BLAS threads wait by spinning, which is ten times slower where the cores are shared.
        with self._threads.limit(limits=1, user_api="blas"):
            return rate(tally, method, previous)

    async def _write(self) -> None:
        if (fit := self.fit) is None:
            return

        def urgency(submission_id: str) -> tuple[bool, bool]:
            shown = self._shown.get(submission_id)
            name = self._name(submission_id)
            battles = fit.ratings.battles_of(name) if name in fit.ratings else 0
            voted_on = shown is None or shown.battles != battles
            return submission_id in self._roster.active, voted_on

        outdated = self._outdated
        if not self._roster.mirror.has_the_past.is_set():  # a retired one may show it already
            outdated = outdated.intersection(self._roster.active)
        for submission_id in heapq.nlargest(_WRITES_A_ROUND, outdated, key=urgency):
            self._outdated.discard(submission_id)
            try:
                if self._is_outdated(submission_id):
                    name = self._name(submission_id)
                    rating = fit.ratings[name].model_copy(update={"last_vote": fit.last_vote})
                    await self._records.commit(submission_id, Rated(rating=rating, rated_as=name))
            except Exception:
                self._outdated.add(submission_id)
                raise

    def _is_outdated(self, submission_id: str) -> bool:
        if (fit := self.fit) is None or (name := self._name(submission_id)) not in fit.ratings:
            return False
        shown, true = self._shown.get(submission_id), fit.ratings[name]
        if shown is None:
            return True
        if shown.last_vote > fit.last_vote:
            return False
        if (shown.battles, shown.pool) != (true.num_battles, true.pool):
            return True
        active = submission_id in self._roster.active
        visible = _VISIBLE_POINTS if active else _VISIBLE_POINTS_WHEN_RETIRED
        ends = zip(shown.ends, _ends(true), strict=True)
        return any(abs(old - new) >= visible for old, new in ends)


def _ends(rating: Rating) -> tuple[float, ...]:
    return *rating.celo_interval, *rating.shown.interval
