"""A local server's start and end. tests/real_vllm repeats these on vLLM itself."""

import os
import signal

import pytest

from tests.deployer.deploying import deployer, inside, pass_the_check, ready, said, submit
from tests.waiting import eventually, is_gone


async def test_a_local_vllm_gets_the_operators_arguments_and_no_key(yard, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    await deployer(yard, vllm_arguments=("--max-num-seqs", "7", "--seed", "3"))
    await submit(yard, "a")
    seen = inside((await ready(yard, "a")).endpoint)
    assert (seen["flags"]["--max-num-seqs"], seen["flags"]["--seed"]) == ("7", "3")
    assert (seen["env"]["VLLM_HOST_IP"], seen["env"].get("VLLM_API_KEY")) == ("127.0.0.1", None)


async def test_a_failed_start_leaves_its_whole_cause_and_the_end_of_its_log(yard):
    words = "Loading.\nValueError: The first line,\n  and the second."
    await deployer(yard, vllm_arguments=("--die-saying", words))
    await yard.start("deleter")
    await submit(yard, "a")
    record = await yard.until("a", lambda record: record.error and record.is_settled)
    assert record.error.message.endswith("ValueError: The first line, and the second.")
    assert await said(yard, "a", words)
    assert list(yard.settings.home.glob("services/*/*/")) == []


@pytest.mark.parametrize("then", ["restore", "teardown"])
async def test_an_engine_process_that_outlives_its_api_process_is_ended(yard, then):
    await deployer(yard)
    await submit(yard, "a")
    seen = inside((await ready(yard, "a")).endpoint)
    os.kill(seen["pid"], signal.SIGKILL)
    await eventually(lambda: is_gone(seen["pid"]))
    assert not is_gone(seen["engine"])
    if then == "teardown":
        await yard.start("deleter")
        await yard.client.teardown("a", wait=True)
    else:
        await yard.start("manager")
        await yard.until("a", lambda record: record.run_of("restore") and record.endpoint)
        assert await said(yard, "a", "The engine is up.")
    assert is_gone(seen["engine"])


async def test_a_service_of_a_later_release_stops_no_other_and_is_left_alone(yard):
    later = yard.settings.home / "services" / yard.state.installation / "later" / "service.json"
    later.parent.mkdir(parents=True)
    later.write_text('{"format_version": 2}')
    await deployer(yard)
    await yard.start("deleter", orphan_grace_seconds=0)
    await submit(yard, "a")
    await ready(yard, "a")
    await yard.client.teardown("a", wait=True)
    assert later.exists()


async def test_a_profile_of_the_live_service_follows_it_when_it_is_restored(yard):
    await deployer(yard, max_services=1)
    await yard.start("manager")
    await submit(yard, "a")
    await pass_the_check(yard, "a")
    before = await yard.until("a", lambda record: record.profiles_live)
    os.kill(inside(before.endpoint)["pid"], signal.SIGKILL)
    await yard.until("a", lambda r: r.profiles_live and r.endpoint != before.endpoint)
    assert (await yard.subjects()).count("service.lost") == 2
