"""Grace periods that outlast a restart, and that a step of the wall clock does not end."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

_LEAST_WATCHED = timedelta(minutes=5)  # for a clock that is wrong at boot to be set


class Grace:
    """The wall clock counts only for the time before this process first saw a thing."""

    def __init__(self, length: timedelta) -> None:
        self.length = length
        self._first_seen: dict[tuple[str, datetime], tuple[float, timedelta]] = {}

    def over(self, began: Mapping[str, datetime]) -> list[str]:
        """Give it every thing that is in its grace, at each look: the others are forgotten."""
        moment, now = time.monotonic(), datetime.now(UTC)
        self._first_seen = {
            thing: self._first_seen.get(thing, (moment, now - thing[1])) for thing in began.items()
        }
        over = []
        for (name, since), (seen, age_then) in self._first_seen.items():
            watched = timedelta(seconds=moment - seen)
            age = min(age_then + watched, now - since) if watched >= _LEAST_WATCHED else watched
            if max(watched, age) >= self.length:
                over.append(name)
        return over
