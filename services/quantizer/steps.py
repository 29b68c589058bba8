"""How far a calibration is, and how long it may still take."""

import time
from collections.abc import Callable
from typing import NamedTuple

from modelyard.schemas.progress import Progress
from modelyard.services.quantizer.calibration import UNITS

_SECONDS_BETWEEN_LINES = 10


class _Start(NamedTuple):
    doing: str
    done: int
    time: float


class StepClock:
    """Listens as `on_layer`. Its pace is of this run's steps alone, not of those it resumed."""

    def __init__(self, report: Callable[[Progress], None]) -> None:
        self._report = report
        self._start: _Start | None = None
        self._is_running = False

    def between(self, progress: Callable[[int, int], None]) -> Callable[[int, int], None]:
        """Bytes say little while steps are counted, so they are passed on only in between."""
        return lambda done, total: None if self._is_running else progress(done, total)

    def __call__(self, doing: str, done: int, total: int) -> None:
        now, start = time.monotonic(), self._start
        if start is None or start.doing != doing:
            start = self._start = _Start(doing, done, now)
        steps, self._is_running = done - start.done, done < total
        left = round((now - start.time) / steps * (total - done)) if steps > 0 else None
        self._report(
            Progress(
                stage="quantize",
                done=done,
                total=total,
                unit=UNITS[doing],
                doing=doing,
                seconds_left=left,
            )
        )


class StepLines:
    """For a log: each part's start and end, and a line every so often between them."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._doing: str | None = None
        self._said = 0.0

    def __call__(self, step: Progress) -> None:
        is_due = time.monotonic() - self._said >= _SECONDS_BETWEEN_LINES
        if is_due or step.doing != self._doing or step.done == step.total:
            self._doing, self._said = step.doing, time.monotonic()
            self._say(step.describe())
