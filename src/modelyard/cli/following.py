"""Shows a submission's stages on stderr as they run: live on a terminal, else line by line."""

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from modelyard.cli.output import console, printable, say
from modelyard.cli.record_view import stage_progress
from modelyard.client import Client
from modelyard.schemas.record import Record
from modelyard.schemas.stages import StageRun, now
from modelyard.state.journal import Progress
from modelyard.system.tasks import guarded

_MARKS = {"done": ("✓", "green"), "failed": ("✗", "red"), "cancelled": ("-", "dim")}
_SECONDS_BETWEEN_LINES = 10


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


def _amount(progress: Progress) -> str:
    if progress.unit == "bytes":
        return f"{progress.done / 1e6:,.0f} of {progress.total / 1e6:,.0f} MB"
    return f"{progress.done} of {progress.total} {progress.unit}"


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
        for run in self._record.stages:
            mark = self._spinner if run.is_open else Text(*_MARKS[run.state])
            grid.add_row(mark, run.label, printable(self._detail(run)))
        return grid

    def _detail(self, run: StageRun) -> str:
        if run.running_since is None or run.note:
            return stage_progress(self._record, run)
        seconds = (run.seconds or 0) + max(0, (now() - run.running_since).total_seconds())
        progress = self._progress.get(run.name)
        return f"{seconds:.1f} s" + (f", {_amount(progress)}" if progress else "")


class _PlainBoard:
    def __init__(self, record: Record) -> None:
        self._said = {run.name: _news(run) for run in record.stages if not run.is_open}
        self._reported: dict[str, tuple[float, Progress]] = {}

    def shown(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def update(self, record: Record) -> None:
        for run in record.stages:
            if run.state != "queued" and self._said.get(run.name) != _news(run):
                self._said[run.name] = _news(run)
                done = "done in " if run.state == "done" else ""
                say(f"{run.name}: {done}{stage_progress(record, run)}")

    def report(self, progress: Progress) -> None:
        when, last = self._reported.get(progress.stage, (-math.inf, None))
        if progress != last and time.monotonic() - when >= _SECONDS_BETWEEN_LINES:
            self._reported[progress.stage] = time.monotonic(), progress
            say(f"{progress.stage}: {_amount(progress)}")


def _news(run: StageRun) -> str:
    """A stage that keeps waiting for the same reason is no news."""
    return (run.is_open and run.note) or run.state
