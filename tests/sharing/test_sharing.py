"""Submissions of the same weights have one service, which goes with the last of them."""

import asyncio

import pytest

from modelyard.schemas import events
from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.schemas.profile import Profile
from modelyard.schemas.service import ServiceId
from modelyard.schemas.sharing import Shape, choose_shape
from modelyard.schemas.wanted import wanted_services
from modelyard.serving import ServiceSpec
from modelyard.serving.process import ProcessServing, end_all
from tests import records
from tests.waiting import eventually

PROFILE = ("profile",)


def test_records_go_in_and_the_wanted_services_come_out_with_their_users():
    shared = ServiceId(Shape("abc", 2048).key, 3)
    profiled = records.checked().model_copy(update={"evaluations": PROFILE})
    quantized = records.after(records.pending("a"), records.quantized())
    given = [
        with_ledger(records.after(quantized, records.ready(), profiled), service=shared),
        with_ledger(records.deployed("b"), service=shared),
        records.pending("too-early"),
        records.after(records.pending("failed"), records.quantized(), records.failure("deploy")),
        with_ledger(records.deployed("from-0-1-0"), service=None),
    ]
    assert wanted_services(given) == {
        shared: {"a": records.ENDPOINT, "b": records.ENDPOINT},
        ServiceId("a", 1, 1): {"a": None},
        ServiceId("from-0-1-0", 1): {"from-0-1-0": records.ENDPOINT},
    }


def test_a_new_shape_can_take_over_from_every_proven_one():
    long, adapted = Shape("w", 9000), Shape("w", 2048, 16)
    assert choose_shape(Shape("w", 300), [], 8192) == Shape("w", 2048)
    assert choose_shape(Shape("w", 300), [], 512) == Shape("w", 512)
    assert choose_shape(Shape("w", 300), [adapted, long], 16384) == adapted
    assert choose_shape(Shape("w", 300, 64), [adapted, long], 16384) == Shape("w", 9000, 64)
    assert Shape.of_key(adapted.key) == adapted
    assert [Shape.needed("k", 1, rank).adapter_rank for rank in (None, 8, 17)] == [0, 16, 64]


async def test_the_same_weights_share_a_service_until_the_last_user_has_left(farm, yard):
    await farm.start(max_services=2)
    a, b, other = await farm.deploy("a"), await farm.deploy("b"), await farm.deploy("c", "xyz")
    assert a.service.name == b.service.name != other.service.name
    assert (b.service.shared_with, other.service.shared_with) == (("a",), ())
    assert (await yard.client.status("a")).service.shared_with == ("b",)
    assert [await farm.weights_of(each) for each in (a, b, other)] == ["abc-0", "abc-0", "xyz-0"]

    await yard.client.teardown("a", wait=True)
    assert (await farm.running(), await farm.weights_of(b)) == (2, "abc-0")
    assert "The inference service stays for others." in await yard.log("a")
    assert (await farm.post(a)).status == 404
    await yard.until("b", lambda record: record.service.shared_with == ())
    await yard.client.deactivate("b", wait=True)
    assert len(await farm.services()) == 1


async def test_an_operator_or_a_submission_can_refuse_to_share(farm):
    await farm.start()
    first, alone = await farm.deploy("a"), await farm.deploy("b", alone=True)
    await farm.replicas["deployer"].stop()
    await farm.yard.start("deployer", **farm.settings, share_services=False)
    kept_apart = await farm.deploy("c")
    assert len({record.service.name for record in (first, alone, kept_apart)}) == 3
    assert (await farm.running(), await farm.weights_of(alone)) == (3, "abc-0")


async def test_no_request_fails_while_a_larger_service_takes_over(farm, yard, slow):
    await farm.start(max_context=2048)
    short = await farm.deploy("short")
    under_way = asyncio.create_task(farm.ask(short, slow))
    contexts = []

    async def keep_asking():
        while len(await farm.services()) > 1 or contexts[-1:] != [4010]:
            contexts.append((await farm.ask(short))["context"])
            await asyncio.sleep(0.02)

    asking = asyncio.create_task(keep_asking())
    await eventually(lambda: contexts)
    long = await farm.deploy("long", tokens=4000)
    moved = await yard.until("short", lambda record: record.service.name == long.service.name)
    assert (moved.endpoint, await farm.running()) == (short.endpoint, 2)
    assert (short.service.context, moved.service.context) == (2048, 4010)
    await asyncio.sleep(2)  # twice what an idle service is given
    slow.unlink()
    assert (await under_way)["context"] == 2048
    await asyncio.wait_for(asking, 60)
    assert set(contexts) == {2048, 4010}
    assert "service.lost" not in await yard.subjects()


async def test_a_teardown_in_the_change_over_leaves_neither_service(farm, yard):
    await farm.start()
    await farm.deploy("short")
    long = await farm.deploy("long", tokens=4000)
    await yard.until("short", lambda record: record.service.name == long.service.name)
    await yard.client.teardown("long", wait=True)
    await yard.client.teardown("short", wait=True)
    assert await farm.services() == []


async def test_one_who_arrives_while_the_last_leaves_gets_a_service_of_a_new_generation(
    farm, yard, monkeypatch
):
    deleting, go_on, delete = asyncio.Event(), asyncio.Event(), ProcessServing.delete

    async def held_up(self, service):
        if service.shape:
            deleting.set()
            await go_on.wait()
        await delete(self, service)

    monkeypatch.setattr(ProcessServing, "delete", held_up)
    await farm.start()
    first = await farm.deploy("leaving")
    await yard.client.deactivate("leaving")
    await deleting.wait()
    await farm.submit("arriving")
    await yard.until("arriving", lambda record: record.ledger.shared_keys)
    go_on.set()
    second = await farm.pass_the_check("arriving")
    await yard.client.teardown("leaving", wait=True)
    assert second.ledger.service == ServiceId(first.ledger.service.key, 2)
    assert (await farm.running(), await farm.weights_of(second)) == (1, "abc-0")


async def test_a_look_from_before_a_user_committed_its_choice_does_not_drop_it(yard, monkeypatch):
    services, key = yard.state.services, Shape("abc", 2048).key
    service, read = await services.join(ServiceId(key, 1), "a"), yard.state.records.get

    async def stale(name):
        await services.join(service, "a")  # the second join, which follows the commit
        return await read(name)

    monkeypatch.setattr(yard.state.records, "get", stale)
    usage = await services.drop_departed(key)
    assert (usage.id, list(usage.users)) == (service, ["a"])


async def test_a_shared_service_that_dies_is_started_once_for_all(farm, yard):
    await farm.start()
    users = [await farm.deploy(name) for name in "abc"]
    end_all(yard.settings.home)
    for user in users:
        back = await yard.until(user.submission_id, lambda r: r.run_of("restore") and r.is_settled)
        assert (back.endpoint, await farm.weights_of(back)) == (user.endpoint, "abc-0")
    assert await farm.running() == 1


async def test_the_users_of_a_service_are_checked_in_turn(farm, yard, monkeypatch):
    running, at_once = [], []

    async def stress_check(model, **_):
        running.append(model)
        await asyncio.sleep(0.5)
        at_once.append(len(running))
        running.remove(model)
        return records.checked().stress

    monkeypatch.setattr("modelyard.services.checker.service.stress_check", stress_check)
    await farm.start()
    await farm.submit("a")
    await farm.submit("b")
    for name in "ab":
        await yard.until(name, lambda record: record.stage == "check")
    await yard.start("checker", check_jobs=2, evaluations=(), **farm.settings)
    for name in "ab":
        checked = await yard.until(name, lambda record: record.status == "deployed")
        assert checked.stress.seconds >= 0.5
    assert at_once == [1, 1]


async def test_a_profile_is_reused_for_the_same_request_shape_unless_it_is_asked_for(farm, yard):
    await farm.start(evaluations=PROFILE)
    await farm.deploy("first", evaluations=PROFILE)
    await yard.until("first", lambda record: record.profiler_endpoint)
    await farm.deploy("same", evaluations=PROFILE)
    await yard.until("same", lambda record: record.run_of("deploy_profiler").code == "profiling")
    measured = Profile(latencies=[], throughput_3p7s=7)
    await yard.state.records.commit("first", events.ModelProfiled(generation=1, profile=measured))
    checker = await yard.start("checker")
    same = await yard.until("same", lambda record: record.profile and record.is_settled)
    assert (same.profile.throughput_3p7s, same.profile.reused) == (7, True)
    assert any(line.startswith("Reused a profile") for line in await yard.log("same"))
    await checker.stop()

    await farm.deploy("longer", evaluations=PROFILE, tokens=200)
    await yard.state.records.publish(events.StageRetry(submission_id="same", stage="profile"))
    for name in ("longer", "same"):
        record = await yard.until(name, lambda record: record.profiler_endpoint)
        assert not record.profiles_live
        await yard.client.teardown(name, wait=True)


async def test_the_time_on_a_device_is_shared_out_once_among_the_users(farm, yard):
    await farm.start()
    await yard.start("deployer", **farm.settings)
    await farm.deploy("a", developer_uid="alice"), await farm.deploy("b", developer_uid="bob")

    async def costs():
        return [(await yard.client.status(name)).device_seconds for name in "ab"]

    clock, before = asyncio.get_running_loop().time, await costs()
    began = clock()
    await yard.until("b", lambda record: record.device_seconds > before[1] + 1)
    await asyncio.gather(*(yard.client.teardown(name, wait=True) for name in "ab"))
    a, b = (after - then for after, then in zip(await costs(), before, strict=True))
    assert a + b < clock() - began + 0.5
    assert abs(a - b) < 0.5


async def test_a_running_service_with_no_stored_users_is_taken_over(farm, yard):
    await farm.start()
    service = (await farm.deploy("a", alone=True)).ledger.service
    await yard.state.services.forget(service)
    await yard.start("deleter", orphan_grace_seconds=0)
    usage = await eventually(lambda: yard.state.services.get(service))
    assert (list(usage.users), await farm.running()) == (["a"], 1)


def test_the_replica_of_a_plain_model_on_a_service_for_adapters_has_the_name_that_is_asked_for():
    shared = ServiceId(Shape("abc", 2048, 16).key, 1)
    record = with_ledger(records.deployed("base"), service=shared)
    for profiler in (False, True):
        spec = ServiceSpec.of(record, profiler=profiler)
        assert spec.served_name == record.served_as(spec.id)


async def test_with_room_for_one_a_request_in_the_change_over_goes_to_the_larger_service(
    farm, yard, monkeypatch
):
    loaded, wait_ready = asyncio.Event(), ProcessServing.wait_ready

    async def slowly(self, spec, report=None):
        if spec.max_model_len > 2048:
            await loaded.wait()
        return await wait_ready(self, spec, report)

    monkeypatch.setattr(ProcessServing, "wait_ready", slowly)
    await farm.start(max_services=1, max_context=2048)
    short = await farm.deploy("short")
    await farm.submit("long", tokens=4000)
    await farm.asleep("short")
    held = asyncio.create_task(farm.ask(short))
    await yard.until("short", lambda record: record.waits_for_room)
    loaded.set()
    await farm.pass_the_check("long")
    assert (await held)["context"] == 4010
    await farm.until_there_are(1)


async def test_a_service_that_a_passing_newcomer_started_again_is_found_by_its_users(
    farm, yard, monkeypatch
):
    started, wait_ready = asyncio.Event(), ProcessServing.wait_ready

    async def never_the_first_time(self, spec, report=None):
        if not started.is_set():
            started.set()
            await asyncio.Future()
        return await wait_ready(self, spec, report)

    await farm.start()
    stays = await farm.deploy("stays")
    await farm.replicas["manager"].stop()
    end_all(yard.settings.home)
    monkeypatch.setattr(ProcessServing, "wait_ready", never_the_first_time)
    await farm.submit("passes")
    await started.wait()
    await yard.start("manager", **farm.settings)
    await yard.client.teardown("passes", wait=True)
    assert await farm.weights_of(stays) == "abc-0"


@pytest.mark.parametrize(("other", "sees"), [("alice", True), ("bob", False)])
async def test_the_log_of_a_service_that_died_is_for_no_other_developer(farm, yard, other, sees):
    await farm.start()
    await farm.deploy("a", developer_uid="alice"), await farm.deploy("b", developer_uid=other)
    end_all(yard.settings.home)
    await yard.until("a", lambda record: record.run_of("restore") and record.is_settled)
    (line,) = [line for line in await yard.log("a") if line.startswith("The end of the log")]
    assert ("GET /health" in line) == sees
