"""Keeps the checkpoint of the records recent, so that starts and lists have little to read."""

from modelyard.schemas.record import Record
from modelyard.state.checkpoint import NEWEST_KEPT, Checkpoint, newest_of
from modelyard.state.record_mirror import RecordMirror
from modelyard.state.records import Records, is_live

CHECKPOINT_SECONDS = 1.0
CHANGES_BETWEEN_CHECKPOINTS = 100


class Checkpointing:
    def __init__(self, records: Records, mirror: RecordMirror) -> None:
        self._records = records
        self._mirror = mirror
        self._live: set[str] = set()
        self._times: dict[str, float] = {}
        self._due_at = 0

    def note(self, submission_id: str, record: Record | None) -> None:
        # One that this release cannot read may be live to a later one.
        if record is None or is_live(record) or record.ledger.outbox:
            self._live.add(submission_id)
        else:
            self._live.discard(submission_id)
        if record is not None:
            self._times[submission_id] = record.timestamp.timestamp()
        if len(self._times) > 2 * NEWEST_KEPT:
            self._times = newest_of(self._times, NEWEST_KEPT)

    async def save(self) -> None:
        """Only from a reading of every record, so that no checkpoint inherits another's fault."""
        await self._mirror.has_the_past.wait()
        if (revision := self._mirror.revision) >= self._due_at:
            live, newest = tuple(sorted(self._live)), newest_of(self._times, NEWEST_KEPT)
            checkpoint = Checkpoint(revision=revision, live=live, newest=newest)
            await self._records.save_checkpoint(checkpoint)
            self._due_at = revision + CHANGES_BETWEEN_CHECKPOINTS
