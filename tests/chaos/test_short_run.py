"""The harness's short run, and the proof that its verdict can be guilty."""

import pytest

from modelyard.schemas.lifecycle.edits import with_fields
from tests.chaos.mortal import POINTS
from tests.chaos.one_machine import OneMachine
from tests.chaos.plan import make_plan
from tests.chaos.run import Run
from tests.chaos.verdict import illegal_changes, wrong_weights
from tests.chaos.weights import Weights
from tests.records import deployed, pending

QUICK_FAULTS = (
    "kill_busy_service",
    "freeze_worker",
    "kill_nats_leader",
    "repeat_and_reorder",
    *(f"crash_{point}" for point in POINTS),
)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return Weights.build(tmp_path_factory.mktemp("weights"), models=1, adapters=2)


async def carry_out(run, folder, nats_program, weights):
    return await run.carry_out(folder, OneMachine(folder, own_mounts=False), nats_program, weights)


async def test_no_fault_breaks_a_rule(tmp_path, nats_program, weights):
    run = Run(seed=1, submissions=5, faults=8, only_faults=QUICK_FAULTS)
    report = await carry_out(run, tmp_path, nats_program, weights)
    assert report.broken == []
    assert report.reached["torndown"] >= report.submissions == 5
    assert report.restarts > 0
    assert report.covered["attached"] > 0 < report.covered["replies checked"]


async def test_a_deleter_that_lies_is_caught(tmp_path, nats_program, weights):
    run = Run(seed=1, submissions=2, faults=0, sabotage="deleter_lies")
    report = await carry_out(run, tmp_path, nats_program, weights)
    assert any("is torndown, and its service is still there" in each for each in report.broken)


def test_an_answer_by_the_bare_base_is_caught(weights):
    base, lora, _ = weights.answers
    record = pending("mine", model_repo=lora)
    right, wrong = (
        {"model": "mine", "choices": [{"text": weights.answers[each]}]} for each in (lora, base)
    )
    assert wrong_weights(weights, record, right) == []
    assert wrong_weights(weights, record, wrong) == [
        f"mine of {lora} was answered as mine by {base}"
    ]


def test_an_illegal_change_of_status_is_caught():
    history = {
        "a": [pending(), with_fields(pending(), status="inactive")],
        "b": [pending(), deployed()],
    }
    assert list(illegal_changes(history)) == [
        "a went from pending in generation 1 to inactive in generation 1"
    ]


def test_a_seed_fixes_the_plan():
    plans = [make_plan(seed, 10, 10, QUICK_FAULTS) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
