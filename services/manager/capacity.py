"""Tells whether a submission waits for room that only a retirement will make."""

from collections.abc import Sequence

from modelyard.schemas.record import Record


class Demand:
    """A record says that it waits for capacity even after room has been made, until its next try.

    So a wait counts only if the deployer has tried, and been turned away, since room last came.
    """

    def __init__(self) -> None:
        self._holders: set[tuple[str, int]] = set()
        self._retirements = 0
        self._worked: dict[tuple[str, int], float] = {}

    def turned_away(self, records: Sequence[Record], retirements: int) -> Record | None:
        """The oldest such submission. `retirements` is how many all replicas have decided."""
        holders = {_key(r) for r in records if r.wants_service and not r.waits_for_capacity}
        if retirements != self._retirements or self._holders - holders:
            self._worked = {}
        self._holders, self._retirements = holders, retirements
        if any(map(_will_free_room, records)):
            self._worked = {}
            return None
        noted, self._worked = self._worked, {}
        waiting = []
        for record in records:
            if not record.waits_for_capacity or (run := record.run_of("deploy")) is None:
                continue
            key, worked = _key(record), run.seconds or 0
            if key in noted:
                self._worked[key] = noted[key]
                if run.state == "waiting" and worked > noted[key]:
                    waiting.append(record)
            elif run.state == "waiting":  # a try under way may have begun before the room came
                self._worked[key] = worked
        return min(waiting, key=lambda record: record.status_time, default=None)


def _key(record: Record) -> tuple[str, int]:
    return record.submission_id, record.generation


def _will_free_room(record: Record) -> bool:
    return record.is_due("release", record.generation) or record.is_being_torn_down
