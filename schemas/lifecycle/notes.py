"""The rules for what workers note on the record without an event."""

from datetime import timedelta

from modelyard.schemas import events, stages
from modelyard.schemas.lifecycle.edits import (
    Refusal,
    announcing,
    finished,
    not_due,
    open_run,
    stopped,
    with_fields,
    with_ledger,
    with_run,
)
from modelyard.schemas.record import Record
from modelyard.schemas.stages import STAGES, never_fails


def started(record: Record, change: stages.StageStarted) -> Record | Refusal:
    run = open_run(record, change.stage)
    if isinstance(run, Refusal):
        return run
    return with_run(
        record,
        change.stage,
        state="running",
        start=run.start or change.time,
        running_since=change.time,
        paused=run.start and (run.start + timedelta(seconds=run.seconds or 0), change.time),
        attempts=run.attempts + (run.state != "waiting"),
    )


def paused(record: Record, change: stages.StagePaused) -> Record | Refusal:
    run = open_run(record, change.stage)
    if isinstance(run, Refusal):
        return run
    record = stopped(record, change.stage, change.state, change.time)
    record = with_run(record, change.stage, code=change.code, note=change.note)
    if not change.blocked or run.blocked_by == change.note:
        return record
    record = with_run(record, change.stage, blocked_by=change.note)
    if not never_fails(change.stage):
        return record
    return announcing(record, events.TeardownBlocked(stage=change.stage, reason=change.note))


def delayed(record: Record, change: stages.StageDelayed) -> Record | Refusal:
    run = open_run(record, change.stage)
    if isinstance(run, Refusal):
        return run
    return with_run(record, change.stage, code=change.code, note=change.note)


def clock_stepped(record: Record, change: stages.ClockStepped) -> Record | Refusal:
    run = open_run(record, change.stage)
    if isinstance(run, Refusal):
        return run
    since = run.running_since and run.running_since + timedelta(seconds=change.seconds)
    return with_run(record, change.stage, running_since=since)


def ended(record: Record, change: stages.StageFinished) -> Record | Refusal:
    if change.stage not in STAGES or STAGES[change.stage].ends_with:
        return Refusal(f"The {change.stage} stage ends with an event.")
    return not_due(record, change.stage) or finished(record, change.stage, change)


def progress_saved(record: Record, change: stages.ProgressSaved) -> Record | Refusal:
    run = open_run(record, change.stage)
    if isinstance(run, Refusal):
        return run
    record = with_ledger(record, saved=record.ledger.saved | {change.stage: change.state})
    return with_run(record, change.stage, code=None, note=None, forgiven=run.attempts - 1)


def artifact_claimed(record: Record, change: stages.ArtifactClaimed) -> Record | Refusal:
    claims = tuple(dict.fromkeys((*record.ledger.claims, change.digest)))
    return not_due(record, "quantize") or with_ledger(record, claims=claims)


def charged(record: Record, change: stages.Charged) -> Record:
    total = record.device_seconds + change.device_seconds
    return with_fields(record, device_seconds=round(total, 3))


def reward_tried(record: Record, change: stages.RewardTried) -> Record:
    return with_fields(record, reward_error=change.error)


def editions_traced(record: Record, change: stages.EditionsTraced) -> Record:
    traced = with_ledger(record, editions={1: ""} | change.editions | record.ledger.editions)
    return traced if traced.rated_as == record.rated_as else with_fields(traced, rating=None)


def rated(record: Record, change: stages.Rated) -> Record | Refusal:
    if (change.rated_as or record.submission_id) != record.rated_as:
        return Refusal(f"{record.submission_id} has other weights or settings by now.")
    if record.rating is not None and record.rating.last_vote > change.rating.last_vote:
        return record  # a slower replica's older fit
    return with_fields(record, rating=change.rating)
