"""The part of the client that starts, follows and votes in comparisons."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

from modelyard.client.transport import ComparisonDesk, Transport
from modelyard.errors import PermanentError
from modelyard.schemas.comparison import (
    Choice,
    Comparison,
    ComparisonRequest,
    NextBallot,
    Question,
    Report,
)

_LOOK_SECONDS = 0.25


class Comparing(ABC):
    async def comparison(self, comparison_id: str) -> Comparison:
        return await (await self._desk()).get(comparison_id)

    async def comparisons(
        self, submission_id: str | None = None, *, limit: int = 20
    ) -> list[Comparison]:
        """The newest first. With a `submission_id`, those in which it is a candidate."""
        return await (await self._desk()).newest(submission_id=submission_id, limit=limit)

    async def watch_comparison(self, comparison_id: str) -> AsyncGenerator[Comparison]:
        """As it is now, and again as it changes, until it is over."""
        desk, seen = await self._desk(), None
        while True:
            if (latest := await desk.get(comparison_id)) != seen:
                yield (seen := latest)
            if latest.is_over:
                return
            await asyncio.sleep(_LOOK_SECONDS)

    async def wait_for_comparison(self, comparison_id: str) -> Comparison:
        """Once it is over, or waits for your votes."""
        async with contextlib.aclosing(self.watch_comparison(comparison_id)) as states:
            while (latest := await anext(states)).status in ("queued", "running"):
                pass
        return latest

    async def cancel_comparison(self, comparison_id: str) -> Comparison:
        return await (await self._desk()).cancel(comparison_id)

    async def report(self, comparison_id: str) -> Report:
        """The comparison with its candidates' replies, the most different first."""
        return await (await self._desk()).report(comparison_id)

    async def ballot(self, comparison_id: str) -> NextBallot:
        """The next two replies to choose between."""
        return await (await self._desk()).ballot(comparison_id)

    async def vote(self, comparison_id: str, ballot_id: str, choice: Choice) -> NextBallot:
        return await (await self._desk()).vote(comparison_id, ballot_id, choice)

    async def conclude_comparison(self, comparison_id: str) -> Comparison:
        """End the voting, and have it answer with the votes so far."""
        return await (await self._desk()).conclude(comparison_id)

    async def start_comparison(
        self, submission_ids: Sequence[str], question: Question, judge_key: str | None = None
    ) -> Comparison:
        if not submission_ids:
            raise PermanentError("bad_submission", "Name at least one candidate to compare.")
        request = ComparisonRequest(submission_ids=submission_ids, **dict(question))
        return await (await self._desk()).start(request, judge_key)

    async def _desk(self) -> ComparisonDesk:
        return await (await self._connected()).comparisons()

    @abstractmethod
    async def _connected(self) -> Transport: ...
