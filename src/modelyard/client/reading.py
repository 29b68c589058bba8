"""The part of the client that reads and follows submissions, and changes none."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Any

from modelyard.client.transport import Transport
from modelyard.errors import PermanentError
from modelyard.schemas.mistakes import did_you_mean
from modelyard.schemas.record import Record
from modelyard.state.journal import LogLine, Progress

_HINTED_FROM = 200


def has_verdict(record: Record) -> bool:
    """Whether it is known if the model can be deployed."""
    return record.status != "pending"


def is_settled(record: Record) -> bool:
    return record.is_settled


class Reading(ABC):
    async def status(self, submission_id: str) -> Record:
        if record := await (await self._connected()).get(submission_id):
            return record
        recent, _ = await self.newest(_HINTED_FROM)
        hint = did_you_mean(submission_id, (record.submission_id for record in recent))
        raise PermanentError("not_found", f"There is no submission {submission_id}.{hint}")

    async def watch(self, submission_id: str) -> AsyncGenerator[Record]:
        """The record as it is now, and again after each change."""
        await self.status(submission_id)
        async with contextlib.aclosing((await self._connected()).watch(submission_id)) as records:
            async for record in records:
                yield record

    async def wait(
        self, submission_id: str, until: Callable[[Record], bool] = has_verdict
    ) -> Record:
        """The first state of the record for which `until` holds."""
        async with contextlib.aclosing(self.watch(submission_id)) as records:
            while not until(record := await anext(records)):
                pass
        return record

    async def progress(self, submission_id: str) -> AsyncGenerator[Progress]:
        """How far the running stages are, a few times a second."""
        await self.status(submission_id)
        transport = await self._connected()
        async with contextlib.aclosing(transport.progress(submission_id)) as reports:
            async for report in reports:
                yield report

    async def logs(self, submission_id: str, *, follow: bool = False) -> AsyncGenerator[LogLine]:
        await self.status(submission_id)
        transport = await self._connected()
        async with contextlib.aclosing(transport.logs(submission_id, follow=follow)) as lines:
            async for line in lines:
                yield line

    async def tail(
        self, submission_id: str | None = None, *, from_start: bool = False
    ) -> AsyncGenerator[dict[str, Any]]:
        """Each event's fields and its `subject`, without end."""
        transport = await self._connected()
        async with contextlib.aclosing(transport.tail(from_start=from_start)) as shown:
            async for event in shown:
                if submission_id in (None, event.get("submission_id")):
                    yield event

    async def members(self, sweep_id: str) -> list[Record]:
        """A sweep's records, in the order of its values."""
        if found := sweep_id and await (await self._connected()).members(sweep_id):
            return sorted(found, key=lambda record: record.timestamp)
        raise PermanentError(
            "not_found", f"There is no sweep {sweep_id}. A member's `status` shows its sweep's id."
        )

    async def newest(self, limit: int, skip: int = 0) -> tuple[list[Record], int]:
        """A page of the records, the newest first, and how many there are in all."""
        return await (await self._connected()).newest(limit, skip)

    async def list(self) -> list[Record]:
        """Every record, the oldest first. With a developer's key, every one of their own."""
        transport = await self._connected()
        latest = {record.submission_id: record async for record in transport.records()}
        return sorted(latest.values(), key=lambda record: record.timestamp)

    @abstractmethod
    async def _connected(self) -> Transport: ...
