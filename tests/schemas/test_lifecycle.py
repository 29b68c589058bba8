import json
from datetime import timedelta

import pytest

from modelyard.schemas import events
from modelyard.schemas.lifecycle import Refusal, advance
from modelyard.schemas.stages import RequestRefused, StagePaused, StageStarted, now
from tests.records import ENDPOINT, after, checked, deployed, failure, pending, quantized, ready


def announced(record):
    return [outgoing.subject for outgoing in record.ledger.outbox]


def redeployed():
    return after(
        deployed(), events.SubmissionDeactivate(sequence=5), events.SubmissionRedeploy(sequence=6)
    )


def test_each_stage_announces_itself_under_an_id_of_its_own():
    record = deployed()
    assert record.status == "deployed"
    assert announced(record) == ["model.quantized", "service.ready", "submission.deployed"]
    bodies = [json.loads(outgoing.body) for outgoing in record.ledger.outbox]
    assert [body["event_id"] for body in bodies] == [f"org-model_v1.1.{n}" for n in (1, 2, 3)]
    assert all(body["submission_id"] == "org-model_v1" for body in bodies)


@pytest.mark.parametrize("event", [quantized(), ready(), checked(), failure("deploy")])
def test_a_repeated_result_is_refused(event):
    assert isinstance(advance(deployed(), event), Refusal)


@pytest.mark.parametrize(
    "late",
    [
        quantized(),
        failure("quantize"),
        events.SubmissionTorndown(generation=1),
        events.SubmissionTeardown(generation=1, sequence=9),
        events.SubmissionTeardown(sequence=4),
    ],
)
def test_nothing_from_an_earlier_generation_applies(late):
    assert isinstance(advance(redeployed(), late), Refusal)


def test_a_teardown_stops_the_stages_and_changes_the_status_only_once_proven():
    asked = after(pending(), quantized(), events.SubmissionTeardown(sequence=2))
    assert (asked.status, asked.stage, asked.wants_service) == ("pending", "teardown", False)
    assert isinstance(advance(asked, ready()), Refusal)
    assert isinstance(advance(asked, failure("teardown")), Refusal)
    done = after(asked, events.SubmissionTorndown(generation=1))
    assert (done.status, done.artifact, done.is_settled) == ("torndown", None, True)


def test_torndown_needs_a_teardown():
    assert isinstance(advance(deployed(), events.SubmissionTorndown(generation=1)), Refusal)


def test_a_failure_keeps_the_artifact_and_gives_up_the_service():
    record = after(pending(), quantized(), ready(), failure("check"))
    assert (record.status, record.error.stage, record.stage) == ("failed", "check", "release")
    assert record.artifact is not None
    assert record.endpoint is None


def test_only_a_deployed_model_is_deactivated():
    refusal = advance(pending(), events.SubmissionDeactivate(sequence=2))
    assert "is pending" in refusal.reason


def test_a_redeploy_is_applied_once_however_often_it_comes():
    failed_again = after(redeployed(), failure("quantize", generation=2))
    assert after(failed_again, events.SubmissionRedeploy(sequence=6)) == failed_again


def test_a_redeploy_that_a_teardown_overtook_brings_nothing_back():
    gone = after(
        deployed(), events.SubmissionTeardown(sequence=7), events.SubmissionTorndown(generation=1)
    )
    assert isinstance(advance(gone, events.SubmissionRedeploy(sequence=6)), Refusal)


def test_a_refused_redeploy_cannot_be_applied_by_a_slower_service():
    record = after(pending(), RequestRefused(generation=1, sequence=5), failure("quantize"))
    assert isinstance(advance(record, events.SubmissionRedeploy(sequence=5)), Refusal)


def test_a_service_lost_in_mid_check_is_restored_and_checked_again():
    record = after(pending(), quantized(), ready(), StageStarted(generation=1, stage="check"))
    record = after(record, events.ServiceLost(generation=1, endpoint=ENDPOINT))
    assert (record.stage, record.endpoint) == ("restore", None)
    record = after(record, ready(endpoint="http://127.0.0.1:10"))
    assert (record.stage, record.run_of("check").attempts) == ("check", 1)


def test_no_repair_brings_back_a_deactivated_service():
    record = after(deployed(), events.SubmissionDeactivate(sequence=5))
    assert isinstance(advance(record, events.ServiceLost(generation=1, endpoint=ENDPOINT)), Refusal)


def test_waiting_costs_no_attempt_and_no_seconds():
    start = now()

    def at(seconds):
        return {"generation": 1, "stage": "quantize", "time": start + timedelta(seconds=seconds)}

    record = after(
        pending(),
        StageStarted(**at(0)),
        StagePaused(**at(1), state="waiting", note="Busy."),
        StageStarted(**at(50)),
        StagePaused(**at(52), state="retrying", note="The Hub is down."),
        StageStarted(**at(60)),
        quantized(time=start + timedelta(seconds=64)),
    )
    run = record.run_of("quantize")
    assert (run.start, run.seconds, run.attempts, run.note) == (start, 7, 2, None)


def test_a_blocked_teardown_alerts_once_for_each_cause():
    record = after(deployed(), events.SubmissionTeardown(sequence=5))
    for cause in ("No right to get.", "No right to get.", "No right to delete."):
        pause = StagePaused(
            generation=1, stage="teardown", state="waiting", note=cause, blocked=True
        )
        record = after(record, StageStarted(generation=1, stage="teardown"), pause)
    assert announced(record).count("teardown.blocked") == 2
    assert record.status == "deployed"


def test_retrying_one_evaluation_leaves_the_others_failure_on_show():
    both = checked().model_copy(update={"evaluations": ("profile", "score")})
    record = after(
        pending(), quantized(), ready(), both, failure("deploy_profiler"), failure("score")
    )
    record = after(record, events.StageRetry(stage="score", sequence=5))
    assert (record.status, record.error.stage) == ("deployed", "deploy_profiler")
