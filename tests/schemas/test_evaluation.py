import pytest

from modelyard.schemas import events
from modelyard.schemas.lifecycle import Refusal, advance
from modelyard.schemas.profile import LatencyLevel, Profile, throughput_3p7s, throughput_at
from modelyard.schemas.score import Score
from modelyard.schemas.stages import ProgressSaved, StageFinished
from tests.records import ARTIFACT, after, checked, failure, pending, quantized, ready

REPLICA = "http://127.0.0.1:10"
# Batch size, throughput, mean, p50 and p90 of chaiml-virgo-edit-v1-1e5_v3.
CHAIVERSE = [
    LatencyLevel(**dict(zip(LatencyLevel.model_fields, row, strict=False)))
    for row in [
        (1, 0.6210409, 1.6101376, 1.6035665, 1.7801182),
        (3, 1.0753524, 2.7819569, 2.8084006, 3.0529202),
        (5, 1.2264544, 4.0556069, 4.0731399, 4.4336633),
        (6, 1.2459915, 4.7892364, 4.8026723, 5.3470279),
        (8, 1.2277996, 6.4733996, 6.4507631, 7.2864692),
        (10, 1.1988082, 8.2998370, 8.3648868, 9.3528060),
    ]
]
REPLICA_READY = events.ProfilerReady(generation=1, endpoint=REPLICA)
PROFILED = events.ModelProfiled(
    generation=1, profile=Profile(latencies=CHAIVERSE, throughput_3p7s=1.2)
)
SCORED = events.ModelScored(generation=1, family_friendly=Score(score=0.9, standard_error=0.02))
REMOVED = StageFinished(generation=1, stage="remove_profiler")


def evaluating(record=None, generation=1, **fields):
    both = checked(generation).model_copy(update={"evaluations": ("profile", "score")})
    return after(record or pending(), quantized(generation, **fields), ready(generation), both)


def due(record):
    return {run.name for run in record.stages if run.is_open}


def test_chaiverses_record_gives_its_throughput_3p7s():
    assert throughput_3p7s(CHAIVERSE) == throughput_3p7s(CHAIVERSE[::-1]) == 1.2


def test_there_is_no_throughput_outside_the_measured_range():
    assert [throughput_at(CHAIVERSE, seconds) for seconds in (1.6, 8.3)] == [None, None]
    assert throughput_3p7s([]) is None
    assert throughput_at(CHAIVERSE[:1], 1.6101376) == 1 / 1.6101376


def test_both_evaluations_follow_deployment_and_end_on_the_record():
    record = evaluating()
    assert (record.status, due(record)) == ("deployed", {"deploy_profiler", "score"})
    record = after(record, REPLICA_READY, PROFILED)
    assert (due(record), record.profiler_endpoint) == ({"remove_profiler", "score"}, None)
    record = after(record, SCORED, REMOVED)
    assert record.is_settled
    assert (record.throughput_3p7s, record.family_friendly_score) == (1.2, 0.9)
    assert all(isinstance(advance(record, again), Refusal) for again in (PROFILED, SCORED))


@pytest.mark.parametrize(
    ("stage", "left"),
    [
        ("deploy_profiler", {"remove_profiler", "score"}),
        ("profile", {"remove_profiler", "score"}),
        ("score", {"profile"}),
    ],
)
def test_a_failed_evaluation_leaves_the_model_deployed_and_the_other_going(stage, left):
    before = [] if stage == "deploy_profiler" else [REPLICA_READY]
    record = after(evaluating(), *before, failure(stage))
    assert (record.is_serving, record.error.stage, due(record)) == (True, stage, left)


def test_a_retry_keeps_the_progress_clears_the_error_and_asks_for_a_newer_replica():
    saved = ProgressSaved(generation=1, stage="profile", state={"levels": 2})
    failed = after(evaluating(), REPLICA_READY, saved, failure("profile"))
    record = after(failed, events.StageRetry(stage="profile", sequence=5))
    assert (record.error, due(record)) == (None, {"deploy_profiler", "score"})
    assert record.ledger.saved == {"profile": {"levels": 2}}
    assert record.ledger.profiler_run > failed.ledger.profiler_run
    assert after(record, REPLICA_READY, PROFILED).ledger.saved == {}


def test_a_retry_that_is_delivered_again_does_not_score_again():
    retry = events.StageRetry(stage="score", sequence=5)
    assert "score" not in due(after(evaluating(), SCORED, retry, SCORED, retry))


def test_a_lost_replica_is_started_again_and_the_live_service_is_left_alone():
    lost = events.ServiceLost(generation=1, endpoint=REPLICA, profiler=True)
    record = after(evaluating(), REPLICA_READY, lost)
    assert (record.is_serving, due(record)) == (True, {"deploy_profiler", "score"})
    assert "profile" in due(after(record, REPLICA_READY))


@pytest.mark.parametrize("kind", [events.SubmissionTeardown, events.SubmissionDeactivate])
def test_taking_the_model_down_ends_both_evaluations(kind):
    record = after(evaluating(), REPLICA_READY, kind(sequence=5))
    assert not record.wants_profiler
    assert all(isinstance(advance(record, late), Refusal) for late in (PROFILED, SCORED))


@pytest.mark.parametrize(
    ("digest", "again"), [("abc", set()), ("new", {"deploy_profiler", "score"})]
)
def test_a_redeploy_evaluates_again_only_if_the_weights_changed(digest, again):
    requests = events.SubmissionDeactivate(sequence=5), events.SubmissionRedeploy(sequence=6)
    record = after(evaluating(), REPLICA_READY, PROFILED, SCORED, *requests)
    artifact = ARTIFACT.model_copy(update={"digest": digest})
    assert due(evaluating(record, 2, artifact=artifact)) == again
