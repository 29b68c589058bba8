"""The lifecycle's rules hold whatever arrives, in whatever order, however often."""

import typing

from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.schemas import events
from modelyard.schemas.lifecycle import Refusal, advance
from modelyard.schemas.record import Record
from modelyard.schemas.stages import Stage, StageFinished, StagePaused, StageStarted
from tests.records import ENDPOINT, REACHED_FROM, checked, failure, pending, quantized, ready

REQUESTS = [events.SubmissionDeactivate, events.SubmissionRedeploy, events.SubmissionTeardown]


def success(stage, generation):
    return {
        "quantize": quantized(generation),
        "deploy": ready(generation),
        "restore": ready(generation),
        "check": checked(generation),
        "teardown": events.SubmissionTorndown(generation=generation),
    }.get(stage) or StageFinished(generation=generation, stage=stage)


def next_change(random, record, history):
    """Mostly what a worker would send now, so that runs get deep; else anything at all."""
    stage = random.choice([record.stage or "check"] * 3 + [random.choice(typing.get_args(Stage))])
    generation = record.generation + random.choice([0] * 8 + [-1, 1])
    about = {"generation": generation, "stage": stage}
    return random.choice(
        [
            *[success(stage, generation)] * 5,
            StageStarted(**about),
            StagePaused(**about, state="waiting", note="Wait.", blocked=random.random() < 0.5),
            failure(stage, generation),
            events.ServiceLost(generation=generation, endpoint=ENDPOINT),
            *(random.choice(REQUESTS)(sequence=len(history) + random.randint(2, 6)) for _ in "ab"),
            *random.sample(history, min(2, len(history))),
        ]
    )


def check_step(before, change, now):
    if now.status != before.status:
        assert before.status in REACHED_FROM[now.status]
    redeployed = now.status == "pending" and before.status != "pending"
    assert now.generation == before.generation + redeployed
    if now.status == "torndown":
        assert before.status == "torndown" or isinstance(change, events.SubmissionTorndown)
        assert (now.artifact, now.endpoint, now.is_settled) == (None, None, True)
    if before.is_being_torn_down:
        assert now.is_being_torn_down or now.status == "torndown"
    if now.status == "pending":
        assert not now.is_settled, "nobody would ever take it up"
    if now.status == "deployed":
        assert now.artifact is not None
        assert now.endpoint is not None or not now.is_settled
    if before.wants_service and not now.wants_service:
        assert now.stage in ("release", "teardown")
    ids = [outgoing.event_id for outgoing in now.ledger.outbox]
    assert len(ids) == len(set(ids))


@given(st.randoms(use_true_random=True))
@settings(max_examples=150)
def test_no_order_of_events_breaks_a_rule(random):
    record, history = pending(), []
    for _ in range(60):
        change = next_change(random, record, history)
        history.append(change)
        result = advance(record, change)
        if isinstance(result, Refusal):
            continue
        check_step(record, change, result)
        if isinstance(change, events.Event):
            again = advance(result, change)
            assert isinstance(again, Refusal) or again == result
        record = result
    assert Record.model_validate_json(record.model_dump_json()).model_dump() == record.model_dump()
