"""The cap and the deadline, on the process back end. A small script stands in for vLLM."""

import asyncio

import pytest

from modelyard import Settings
from modelyard.schemas.events import ModelProfiled
from modelyard.schemas.profile import Profile
from modelyard.schemas.service import ServiceId
from modelyard.state.slots import Cap, Slots
from tests import records
from tests.artifacts import finish_in
from tests.deployer.deploying import deployer, pass_the_check, ready, running, said, submit
from tests.stack_process import Home
from tests.waiting import eventually


async def test_beyond_the_cap_submissions_wait_in_order_say_so_and_hold_up_no_worker(yard):
    await deployer(yard, max_services=1, deploy_jobs=1, max_attempts=1)
    await yard.start("deleter")
    await submit(yard, "a", "b", "c")
    assert await running(yard) == ["a"]
    assert "number 2 in the queue" in (await yard.state.records.get("c")).run_of("deploy").note

    await yard.client.teardown("a")
    assert (await ready(yard, "b")).run_of("deploy").attempts == 1
    assert await running(yard) == ["b"]
    assert sum("Every slot" in line for line in await yard.log("b")) == 1
    await yard.until("c", lambda record: "number 1" in record.run_of("deploy").note)


async def test_a_slot_is_free_only_once_its_service_is_gone(yard):
    await deployer(yard, max_services=1)
    await submit(yard, "a", "b")
    await ready(yard, "a")
    await yard.publish("submission.teardown", {"submission_id": "a"})
    await yard.state.records.commit("a", records.failure("check"))
    for _ in range(3):
        spent = (await yard.state.records.get("b")).run_of("deploy").seconds
        await yard.until("b", lambda record, spent=spent: record.run_of("deploy").seconds != spent)
    assert await running(yard) == ["a"]
    await yard.start("deleter")
    await ready(yard, "b")


async def test_a_submission_that_gives_up_its_place_holds_up_nobody(yard):
    await deployer(yard, max_services=1)
    await yard.start("deleter")
    await submit(yard, "a", "b", "c")
    for name in "ba":
        await yard.client.teardown(name, wait=True)
    await ready(yard, "c")


async def test_racing_deployers_never_pass_the_cap(yard):
    slots = await Slots.open(yard.state.link, yard.settings.model_copy(update={"max_services": 3}))
    claims = [ServiceId(submission_id=f"m{number}", generation=1) for number in range(12)]
    answers = await asyncio.gather(*map(slots.ask, claims))
    assert sum(answer.holds(claim) for answer, claim in zip(answers, claims, strict=True)) == 3
    assert len((await slots.allocation()).waiting) == 9


async def test_the_cap_can_be_set_lowered_and_raised_while_models_run(yard):
    await yard.start("deleter")
    replica = await deployer(yard)
    await submit(yard, "a", "b")
    await replica.stop()
    replica = await deployer(yard, max_services=1)
    await submit(yard, "c")
    assert await running(yard) == ["a", "b"]
    await replica.stop()
    await deployer(yard, max_services=3)
    await ready(yard, "c")


async def test_profiling_replicas_count_and_are_not_starved_by_live_models(yard):
    await deployer(yard, max_services=3, evaluations=("profile",))
    await yard.start("deleter")
    await submit(yard, "a", "b", "c")
    await pass_the_check(yard, "a")
    await yard.until("a", lambda record: record.profiler_endpoint)
    await pass_the_check(yard, "b")
    await yard.until("b", lambda record: record.run_of("deploy_profiler").code == "no_capacity")
    assert await running(yard) == ["a", "a*", "b"]

    profiled = ModelProfiled(generation=1, profile=Profile(latencies=[]))
    await yard.state.records.commit("a", profiled)
    await yard.until("b", lambda record: record.profiler_endpoint)
    assert await running(yard) == ["a", "b", "b*"]


@pytest.mark.parametrize("cap", [1, 2])
async def test_where_live_models_hold_every_slot_the_live_service_is_profiled(yard, cap):
    await deployer(yard, max_services=cap)
    await submit(yard, *"ab"[:cap])
    await pass_the_check(yard, "a")
    record = await yard.until("a", lambda record: record.profiler_endpoint)
    assert (record.status, record.profiler_endpoint) == ("deployed", record.endpoint)
    assert await running(yard) == list("ab"[:cap])
    await eventually(lambda: said(yard, "a", f"every slot (max_services is {cap})"))


async def test_a_deployer_killed_with_a_slot_in_hand_leaks_none(yard, nats_server, loading):
    loading.touch()
    given = {"nats_url": nats_server.url, "engine": "vllm", "max_services": 1, "lease_seconds": 5}
    with Home(yard.settings.home, **given).spawn("service", "deployer") as process:
        try:
            await submit(yard, "a")
        finally:
            process.kill()
    loading.unlink()
    await deployer(yard, max_services=1)
    await yard.start("deleter")
    await submit(yard, "b")
    await yard.client.teardown("a")
    await ready(yard, "b")
    allocation = await (await Slots.open(yard.state.link, yard.settings)).allocation()
    assert ([claim.submission_id for claim in allocation.held], allocation.waiting) == (["b"], ())


async def test_restarting_the_deployer_does_not_restart_the_deadline(yard, loading, monkeypatch):
    monkeypatch.setattr("modelyard.services.deployer.starting._LAST_LOOK_SECONDS", 0.01)
    loading.touch()
    await finish_in(yard)
    await yard.state.records.create(records.pending("a"))
    await yard.state.records.commit("a", records.quantized())
    for _ in range(30):  # each works for a fifth of the deadline
        replica = await deployer(yard, deploy_timeout_seconds=1.5, stop_grace_seconds=0.3)
        await yard.until("a", lambda record: record.error or record.run_of("deploy").running_since)
        await replica.stop()
        if error := (await yard.state.records.get("a")).error:
            break
    assert error.code == "deploy_timeout"


def test_on_one_machine_only_one_profiling_replica_runs_at_a_time():
    cap = Cap.of(Settings(max_services=None))
    held = [ServiceId(submission_id=name, generation=1) for name in "abc"]
    first, second = (ServiceId(submission_id=name, generation=1, profiler_run=1) for name in "ab")
    assert cap.has_room(held, first)
    assert not cap.has_room([*held, first], second)
    assert cap.has_room([*held, first], ServiceId(submission_id="d", generation=1))
