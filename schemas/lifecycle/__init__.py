"""The lifecycle, as a pure function: a record and a change give the next record, or a refusal."""

from collections.abc import Callable
from typing import Any

from modelyard.schemas import events, stages
from modelyard.schemas.lifecycle import evaluation, notes, pipeline, requests, serving
from modelyard.schemas.lifecycle.edits import Refusal, with_ledger
from modelyard.schemas.record import Ledger, Record
from modelyard.schemas.stages import Change, StageRun

__all__ = ["Refusal", "admitted", "advance"]

_RULES: dict[type[Change], Callable[[Record, Any], Record | Refusal]] = {
    events.SubmissionDeactivate: requests.deactivate,
    events.SubmissionRedeploy: requests.redeploy,
    events.SubmissionTeardown: requests.teardown,
    events.SubmissionPin: requests.pin,
    events.StageRetry: evaluation.retry,
    stages.RequestRefused: requests.refused,
    stages.StageStarted: notes.started,
    stages.StagePaused: notes.paused,
    stages.StageDelayed: notes.delayed,
    stages.StageFinished: notes.ended,
    stages.ProgressSaved: notes.progress_saved,
    stages.ArtifactClaimed: notes.artifact_claimed,
    stages.RewardTried: notes.reward_tried,
    stages.Rated: notes.rated,
    stages.EditionsTraced: notes.editions_traced,
    stages.Charged: notes.charged,
    stages.ClockStepped: notes.clock_stepped,
    stages.ServiceChosen: serving.chosen,
    stages.ServiceChanged: serving.changed,
    events.ModelQuantized: pipeline.quantized,
    events.ModelDamaged: pipeline.damaged,
    stages.ArtifactNeeded: pipeline.needed,
    events.ServiceReady: serving.ready,
    events.ServiceWanted: serving.wanted,
    events.ServiceLost: serving.lost,
    events.SubmissionDeployed: pipeline.deployed,
    events.StageFailed: pipeline.failed,
    events.SubmissionTorndown: pipeline.torndown,
    events.ProfilerReady: evaluation.profiler_ready,
    events.ModelProfiled: evaluation.profiled,
    events.ModelScored: evaluation.scored,
}


def admitted(
    event: events.SubmissionCreated, submission_id: str, admission_key: str, *, light: bool
) -> Record:
    """A submission's first record."""
    time = stages.now()  # not the event's, which a publisher may have set to anything
    return Record(
        submission_id=submission_id,
        timestamp=time,
        status_time=time,
        stages=(StageRun(name="quantize"),),
        submission=event.submission,
        is_internal_developer=event.is_internal_developer,
        formatter=event.formatter,
        generation_params=event.generation_params.resolved(light=light, preset=event.preset),
        preset=event.preset,
        ledger=Ledger(
            admission_key=admission_key,
            generation_sequence=event.sequence,
            request_sequence=event.sequence,
        ),
    )


def advance(record: Record, change: Change) -> Record | Refusal:
    """Apply `change`. Any event that must be published is in the next record's outbox."""
    if isinstance(change, events.Request):
        return _request(record, change)
    timeless = isinstance(change, stages.Rated | stages.EditionsTraced | stages.Charged)
    if change.generation != record.generation and not timeless:
        return _stale(record, change)
    return _RULES[type(change)](record, change)


def _request(record: Record, request: events.Request) -> Record | Refusal:
    ledger = record.ledger
    if ledger.has_applied(request.sequence):
        return record
    if request.generation not in (None, record.generation):
        return _stale(record, request)
    if request.sequence < ledger.generation_sequence:
        return Refusal(f"{record.submission_id} was redeployed after this request was made.")
    result = _RULES[type(request)](record, request)
    if isinstance(result, Refusal):
        return result
    if request.sequence == ledger.refused_sequence:
        return Refusal(f"{record.submission_id} was in no state for this request when it came.")
    if isinstance(request, events.SubmissionPin | events.StageRetry):
        return result  # neither says whether the model should run, so neither overtakes a redeploy
    return with_ledger(result, request_sequence=max(request.sequence, ledger.request_sequence))


def _stale(record: Record, change: Change) -> Refusal:
    return Refusal(
        f"{record.submission_id} is at generation {record.generation}, not {change.generation}."
    )
