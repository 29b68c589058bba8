"""Each submission's own log, and the progress of its running stage."""

import contextlib
import uuid
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from modelyard.bus.layout import LOG_SUBJECT
from modelyard.bus.streams import Stream
from modelyard.schemas.progress import Progress as Progress
from modelyard.schemas.stages import now

Level = Literal["INFO", "WARNING", "ERROR"]

_PROGRESS_SUBJECT = "modelyard.progress"


class LogLine(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    timestamp: datetime = Field(default_factory=now)
    level: Level = "INFO"
    entry: str

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"format_version"})


class Journal:
    """Log lines are stored. Progress only goes to whoever watches, so it crowds out no line."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def write(self, submission_id: str, line: LogLine, *, once: str | None = None) -> None:
        """Add a line. Lines with the same `once` are stored as one."""
        await self._stream.append(
            f"{LOG_SUBJECT}.{submission_id}",
            line.model_dump_json().encode(),
            message_id=once or uuid.uuid4().hex,
        )

    async def lines(self, submission_id: str, *, follow: bool = False) -> AsyncGenerator[LogLine]:
        async with contextlib.aclosing(self.numbered(submission_id, follow=follow)) as lines:
            async for _, line in lines:
                yield line

    async def numbered(
        self, submission_id: str, *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[tuple[int, LogLine]]:
        """Each line with its place in the stream, `after` which a reader can go on."""
        messages = self._stream.read(f"{LOG_SUBJECT}.{submission_id}", after=after, follow=follow)
        async with contextlib.aclosing(messages):
            async for message in messages:
                yield message.metadata.sequence.stream, LogLine.model_validate_json(message.data)

    async def report(self, submission_id: str, progress: Progress) -> None:
        body = progress.model_dump_json().encode()
        await self._stream.link.broadcast(f"{_PROGRESS_SUBJECT}.{submission_id}", body)

    async def progress(self, submission_id: str) -> AsyncGenerator[Progress]:
        reports = self._stream.link.listen(f"{_PROGRESS_SUBJECT}.{submission_id}")
        async with contextlib.aclosing(reports):
            async for report in reports:
                yield Progress.model_validate_json(report)
