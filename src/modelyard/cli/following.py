"""Shows submissions' stages on stderr as they run: live on a terminal, else line by line."""

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from modelyard.cli.output import console, printable, say, status_in_words
from modelyard.cli.record_view import stage_progress, stages_shown
from modelyard.client import Client
from modelyard.schemas.record import Record
from modelyard.schemas.stages import StageRun, now
from modelyard.state.journal import Progress
from modelyard.system.tasks import guarded, together

_MARKS = {"done": ("✓", "green"), "failed": ("✗", "red"), "cancelled": ("-", "dim")}
_SECONDS_BETWEEN_LINES = 10
_FOLLOWED_AT_ONCE = 64  # each is a stream, of which a key may have only so many


async def follow(client: Client, record: Record, until: Callable[[Record], bool]) -> Record:
    """Show the stages until `until` holds, and return the record as it then is."""
    board = _LiveBoard(record) if sys.stderr.isatty() else _PlainBoard(record)

    def seen(latest: Record) -> bool:
        board.update(latest)
        return until(latest)

    async def relay() -> NoReturn:
        while True:
            async with contextlib.aclosing(client.progress(record.submission_id)) as reports:
                async for report in reports:
                    board.report(report)
            await asyncio.sleep(1)

    with board.shown():
        return await guarded(client.wait(record.submission_id, seen), relay())


async def follow_all(
    client: Client, records: Sequence[Record], until: Callable[[Record], bool]
) -> list[Record]:
    """As `follow`, in one table with a row for each."""
    board = _LiveTable(records, until) if sys.stderr.isatty() else _PlainTable(records)
    places = asyncio.Semaphore(_FOLLOWED_AT_ONCE)

    def seen(latest: Record) -> bool:
        board.update(latest)
        return until(latest)

    async def follow_one(record: Record) -> Record:
        async with places:
            return await client.wait(record.submission_id, seen)

    with board.shown():
        return await together(map(follow_one, records))


def _seconds(run: StageRun) -> float:
    running = (now() - run.running_since).total_seconds() if run.running_since else 0
    return (run.seconds or 0) + max(0, running)


class _LiveBoard:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._progress: dict[str, Progress] = {}
        self._spinner = Spinner("dots", style="cyan")

    def shown(self) -> Live:
        return Live(console=console(stderr=True), get_renderable=self._render, transient=True)

    def update(self, record: Record) -> None:
        self._record = record

    def report(self, progress: Progress) -> None:
        self._progress[progress.stage] = progress

    def _render(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        for run in stages_shown(self._record):
            mark = self._spinner if run.is_open else Text(*_MARKS[run.state])
            grid.add_row(mark, run.label, printable(self._detail(run)))
        return grid

    def _detail(self, run: StageRun) -> str:
        if run.running_since is None or run.note:
            return stage_progress(self._record, run)
        progress = self._progress.get(run.name)
        return f"{_seconds(run):.1f} s" + (f", {progress.describe()}" if progress else "")


class _LiveTable:
    def __init__(self, records: Sequence[Record], until: Callable[[Record], bool]) -> None:
        self._records = {record.submission_id: record for record in records}
        self._is_done = until
        self._console = console(stderr=True)
        self._spinner = Spinner("dots", style="cyan")

    def shown(self) -> Live:
        return Live(console=self._console, get_renderable=self._render, transient=True)

    def update(self, record: Record) -> None:
        self._records[record.submission_id] = record

    def _render(self) -> Group:
        records = list(self._records.values())
        done = sum(map(self._is_done, records))
        if len(records) >= self._console.height:
            records.sort(key=self._is_done)  # the screen's edge then hides those that are done
        grid = Table.grid(padding=(0, 1))
        for record in records:
            mark = Text(*_MARKS["failed" if record.status == "failed" else "done"])
            cells = (record.submission_id, record.submission.model_name or "", self._state(record))
            shown = (printable(" ".join(cell.split())) for cell in cells)
            grid.add_row(mark if self._is_done(record) else self._spinner, *shown)
        return Group(f"{done} of {len(records)} done", grid)

    def _state(self, record: Record) -> str:
        run = record.run_of(record.stage) if record.stage else None
        if run is None or self._is_done(record):
            return status_in_words(record)
        if run.running_since is None or run.note:
            return f"{run.label}, {stage_progress(record, run)}"
        return f"{run.label}, {_seconds(run):.1f} s"


class _PlainTable:
    def __init__(self, records: Sequence[Record]) -> None:
        self._boards = {r.submission_id: _PlainBoard(r, f"{r.submission_id} ") for r in records}

    def shown(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def update(self, record: Record) -> None:
        self._boards[record.submission_id].update(record)


class _PlainBoard:
    def __init__(self, record: Record, prefix: str = "") -> None:
        self._prefix = prefix
        self._said = {run.name: _news(run) for run in record.stages if not run.is_open}
        self._reported: dict[str, tuple[float, Progress]] = {}

    def shown(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def update(self, record: Record) -> None:
        for run in record.stages:
            if run.state != "queued" and self._said.get(run.name) != _news(run):
                self._said[run.name] = _news(run)
                done = "done in " if run.state == "done" else ""
                say(f"{self._prefix}{run.name}: {done}{stage_progress(record, run)}")

    def report(self, progress: Progress) -> None:
        when, last = self._reported.get(progress.stage, (-math.inf, None))
        is_due = time.monotonic() - when >= _SECONDS_BETWEEN_LINES
        if progress != last and (is_due or (last and progress.doing != last.doing)):
            self._reported[progress.stage] = time.monotonic(), progress
            say(f"{progress.stage}: {progress.describe()}")


def _news(run: StageRun) -> str:
    """A stage that keeps waiting for the same reason is no news."""
    return (run.is_open and run.note) or run.state
