from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from modelyard.system import clock

WEEK, MINUTE = timedelta(weeks=1), timedelta(minutes=1)
START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("age", "step_before", "step_after", "ends_after"),
    [
        (0, 0, 0, WEEK),
        (0.5, 0, 0, WEEK / 2),
        (3, 0, 0, 5 * MINUTE),
        (0, 0, 50, WEEK),
        (0, 0, -50, WEEK),
        (0.5, 50, -50, WEEK / 2),
        (0, -50, 50, WEEK),
    ],
)
def test_no_step_of_the_wall_clock_cuts_a_grace_short_or_makes_it_endless(
    monkeypatch, age, step_before, step_after, ends_after
):
    """Age and steps are in weeks, before and after this process first sees the thing."""
    grace = clock.Grace(WEEK)

    def is_over(passed, steps):
        wall = SimpleNamespace(now=lambda _: START + passed + steps * WEEK)
        monkeypatch.setattr(clock, "datetime", wall)
        monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=passed.total_seconds))
        return grace.over({"thing": START - age * WEEK}) == ["thing"]

    assert not is_over(timedelta(), step_before)
    assert not is_over(ends_after - MINUTE, step_before + step_after)
    assert is_over(ends_after, step_before + step_after)
