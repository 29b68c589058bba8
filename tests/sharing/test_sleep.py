"""Idle services make room, and a request wakes them."""

import asyncio
import re

from modelyard.services.deployer import sleeping
from modelyard.serving.process import ProcessServing
from modelyard.system.tasks import guarded
from tests.gateway.harness import HELLO
from tests.waiting import eventually


async def test_the_one_that_has_been_idle_longest_makes_room_and_a_request_wakes_it(farm, yard):
    await farm.start(max_services=2)
    a, b = await farm.deploy("a", "aaa"), await farm.deploy("b", "bbb")
    await farm.ask(a)
    await farm.deploy("c", "ccc")
    sleeper = await farm.asleep("b")
    assert (sleeper.status, sleeper.endpoint, await farm.running()) == ("deployed", b.endpoint, 2)
    assert "The inference service went to sleep to make room." in await yard.log("b")

    for path in ("health", "v1/models"):
        assert (await farm.session.get(f"{b.endpoint}/{path}")).status == 200
    assert "service.wanted" not in await yard.subjects()
    assert await farm.weights_of(b) == "bbb-0"
    await farm.asleep("a")
    assert (await farm.admin.post("/models/a/chat", HELLO))["model_output"] == "aaa-0"
    assert await farm.running() == 2
    assert "service.lost" not in await yard.subjects()


async def test_a_newcomer_waits_while_none_is_idle_and_says_for_what(farm, yard, slow):
    await farm.start(max_services=1)
    busy = await farm.deploy("busy", "aaa", developer_uid="alice")
    stream = await farm.post(busy, slow, stream=True)
    await farm.submit("own", "bbb", developer_uid="alice")
    await farm.submit("strange", "ccc", developer_uid="bob")
    own, strange = [
        (await yard.until(name, lambda record: record.run_of("deploy").note)).run_of("deploy").note
        for name in ("own", "strange")
    ]
    assert own.endswith("are in use, among them busy. One will sleep when it is idle.")
    assert strange.endswith("are in use. One will sleep when it is idle.")
    await asyncio.sleep(2)  # twice what an idle service is given
    slow.unlink()
    assert (await stream.text()).endswith("data: [DONE]\n\n")
    await asyncio.gather(*map(farm.pass_the_check, ("own", "strange")))


async def test_a_newcomer_goes_on_when_another_puts_to_sleep_the_service_that_it_watches(
    farm, yard, monkeypatch
):
    watching, once_quiet = asyncio.Event(), sleeping.Sleeper._once_quiet

    async def watched(self, seen):
        watching.set()
        return await once_quiet(self, seen)

    monkeypatch.setattr(sleeping.Sleeper, "_once_quiet", watched)
    monkeypatch.setattr(sleeping, "QUIET_SECONDS", 1000)
    await farm.start(max_services=1)
    idle = (await farm.deploy("idle", "aaa")).ledger.service
    await farm.submit("new", "bbb")
    await watching.wait()
    assert await yard.state.services.mark_asleep(await yard.state.services.get(idle))
    await farm.pass_the_check("new")
    assert await farm.running() == 1


async def test_a_request_is_held_only_within_the_bound(farm, yard, slow):
    await farm.start(max_services=1, wake_timeout_seconds=2)
    sleeper, busy = await farm.deploy("a", "aaa"), await farm.deploy("b", "bbb")
    stream = await farm.post(busy, slow, stream=True)
    refused = await farm.post(sleeper)
    assert (refused.status, (await refused.json())["error"]["code"]) == (503, "still_asleep")
    slow.unlink()
    await stream.read()
    await yard.until("a", lambda record: record.is_settled and not record.is_asleep)


async def test_more_models_than_fit_all_answer_when_asked_at_once(farm):
    await farm.start(max_services=2)
    models = [await farm.deploy(name, name * 3) for name in "abcd"]
    answers = await asyncio.gather(*map(farm.weights_of, models))
    assert answers == ["aaa-0", "bbb-0", "ccc-0", "ddd-0"]
    assert await farm.running() <= 2


async def test_an_idle_service_sleeps_after_its_time_and_can_be_joined_and_left(farm, yard):
    await farm.start(sleep_after_seconds=1)
    await farm.deploy("a")
    await farm.asleep("a")
    await farm.until_none_runs()
    joined = await farm.deploy("b")
    assert (joined.service.shared_with, joined.service.asleep) == (("a",), False)
    await farm.asleep("b")
    for name in "ab":
        await yard.client.teardown(name, wait=True)
    assert await farm.services() == []


async def test_a_sleep_that_was_cut_short_is_finished(farm, yard, monkeypatch):
    cut, sleep = asyncio.Event(), ProcessServing.sleep

    async def dying_once(self, service):
        if not cut.is_set():
            cut.set()
            await asyncio.Future()
        await sleep(self, service)

    monkeypatch.setattr(ProcessServing, "sleep", dying_once)
    await farm.start(sleep_after_seconds=1)
    record = await farm.deploy("a")
    await cut.wait()
    await farm.replicas["deployer"].stop()
    await yard.start("deployer", engine="vllm")
    await farm.until_none_runs()
    assert await farm.weights_of(record) == "abc-0"


async def test_battles_take_the_awake_and_each_sleeper_gets_its_turn(farm, yard):
    await farm.start(max_services=3)
    for name in "abcd":
        await farm.deploy(name, name * 3)
    await farm.asleep("a")
    await farm.admin.get("/me")  # which has the gateway catch up

    async def battle():
        answer = await farm.admin.send("POST", "/battles", HELLO)
        return set(re.findall(r'"([a-d]{3}-0)"', answer.text))

    first = await battle()
    assert len(first) == 2
    assert "aaa-0" not in first

    async def has_had_its_turn():
        return "aaa-0" in await battle()

    await eventually(has_had_its_turn)


async def test_battles_do_not_keep_a_newcomer_out(farm, yard, slow):
    await farm.start(max_services=3, fair_battles=10**6)
    _, *others = [await farm.deploy(name, name * 3) for name in "abc"]
    # Or one of these could be idle by the luck of the draw.
    streams = [await farm.post(record, slow, stream=True) for record in others]

    async def keep_battling():
        while True:
            await farm.admin.send("POST", "/battles", HELLO)

    await guarded(farm.deploy("d", "ddd"), keep_battling())
    assert "The inference service went to sleep to make room." in await yard.log("a")
    slow.unlink()
    await asyncio.gather(*(stream.read() for stream in streams))
