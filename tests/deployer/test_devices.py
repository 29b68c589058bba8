"""Which device a service gets, and when. The GPUs' figures are faked."""

import asyncio
import os
import signal
from types import SimpleNamespace

import pytest

from modelyard.schemas.service import ServiceId
from modelyard.serving import NoRoomError, ServiceSpec
from modelyard.serving.backends import open_serving
from tests.artifacts import finish_in
from tests.deployer.deploying import deployer, inside, pass_the_check, ready, running, said, submit
from tests.records import NEMO
from tests.waiting import eventually, is_gone


async def test_the_record_and_the_log_say_which_engine_and_device_serve(yard, gpus):
    gpus.have(10, 70)
    await deployer(yard)
    await submit(yard, "a_v1", **NEMO)
    record = await ready(yard, "a_v1")
    facts = {"name": "a-v1", "engine": "vllm", "device": "cuda:1", "context": 2048}
    assert record.as_json()["service"] == facts | {"shared_with": [], "asleep": False}
    assert record.gpu_counts == {"NVIDIA H100": 1}
    assert inside(record.endpoint)["env"]["CUDA_VISIBLE_DEVICES"] == "GPU-1f"
    await eventually(lambda: said(yard, "a_v1", "It is vLLM on cuda:1."))


async def test_only_the_setting_sends_a_model_to_the_cpu(yard, gpus):
    gpus.have(80)
    await deployer(yard, serving_device="cpu")
    await submit(yard, "a", **NEMO)
    record = await ready(yard, "a")
    assert (record.service.device, record.gpu_counts) == ("cpu", {})
    assert inside(record.endpoint)["env"]["CUDA_VISIBLE_DEVICES"] == ""


async def test_a_model_that_the_gpu_could_never_hold_fails_with_the_sizes(yard, gpus):
    gpus.have(12, total_gb=12)
    await deployer(yard)
    await submit(yard, "a", **NEMO)
    error = (await yard.until("a", lambda record: record.error)).error
    assert error.code == "model_too_large"
    assert "needs 16.3 GB" in error.message
    assert "has 12.0 GB" in error.message
    assert await running(yard) == []


async def test_a_model_waits_for_memory_that_another_program_holds(yard, gpus):
    gpus.have(10)
    await deployer(yard, max_attempts=1)
    await submit(yard, "a", **NEMO)
    run = (await yard.state.records.get("a")).run_of("deploy")
    assert (run.code, await running(yard)) == ("no_memory", [])
    assert "needs 16.3 GB" in run.note
    assert "cuda:0 has 9 GB of its 80.0 GB left. Other programs" in run.note
    gpus.have(80)
    assert (await ready(yard, "a")).service.device == "cuda:0"


async def test_services_that_start_at_once_are_never_given_the_same_memory(yard, gpus, loading):
    gpus.have(48, total_gb=48)  # and so it stays, as none of them has loaded anything yet
    loading.touch()
    for _ in range(2):
        await deployer(yard)
    await yard.start("deleter")
    await asyncio.gather(*(submit(yard, name, **NEMO) for name in "abcd"))
    first, second = await running(yard)
    loading.unlink()
    for name in (first, second):
        flags = inside((await ready(yard, name)).endpoint)["flags"]
        assert int(flags["--kv-cache-memory-bytes"]) == 32_768 * 163_840
        assert float(flags["--gpu-memory-utilization"]) == pytest.approx(0.396)
    assert await running(yard) == [first, second]

    for name in (first, second):
        await yard.client.teardown(name)
    for name in {*"abcd"} - {first, second}:
        await ready(yard, name)


async def test_a_newcomer_does_not_take_the_memory_of_a_service_that_is_to_be_restored(yard, gpus):
    gpus.have(24, total_gb=24)
    await deployer(yard)
    await submit(yard, "a", **NEMO)
    pid = inside((await ready(yard, "a")).endpoint)["pid"]
    os.kill(pid, signal.SIGKILL)
    await eventually(lambda: is_gone(pid))
    await submit(yard, "b", **NEMO)
    await yard.start("manager")
    await yard.until("a", lambda record: record.run_of("restore") and record.endpoint)
    assert (await yard.state.records.get("b")).run_of("deploy").code == "no_memory"


@pytest.mark.parametrize(
    "words", ["ValueError: Free memory on device", "OSError: [Errno 98] Address already in use"]
)
async def test_memory_or_a_port_that_is_taken_during_a_start_is_tried_for_again(yard, words):
    await deployer(yard, vllm_arguments=("--die-saying", words))
    await submit(yard, "a")
    record = await yard.until("a", lambda record: record.error)
    assert record.run_of("deploy").attempts == yard.settings.max_attempts


async def test_a_profiling_replica_gets_just_what_the_live_service_has(yard, gpus):
    gpus.have(80, 60)
    await deployer(yard)
    await submit(yard, "a", **NEMO)
    await pass_the_check(yard, "a")
    record = await yard.until("a", lambda record: record.profiler_endpoint)
    live, replica = (inside(at)["flags"] for at in (record.endpoint, record.profiler_endpoint))
    assert live.pop("--port") != replica.pop("--port")
    assert (live, record.ledger.profiler_device) == (replica, "cuda:1")


@pytest.mark.parametrize("short_of", ["gpu", "host"])
async def test_with_no_memory_for_a_replica_the_live_service_is_profiled(
    yard, gpus, monkeypatch, short_of
):
    gpus.have(44, total_gb=44 if short_of == "gpu" else 80)  # two fit, but not the judge too
    if short_of == "host":
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    await deployer(yard)
    await submit(yard, "a", **NEMO)
    await pass_the_check(yard, "a")
    record = await yard.until("a", lambda record: record.profiler_endpoint)
    assert (record.profiler_endpoint, await running(yard)) == (record.endpoint, ["a"])
    await eventually(lambda: said(yard, "a", "no replica has room. It needs"))


async def test_a_gpu_that_cannot_be_read_blocks_the_deploy(yard, gpus):
    gpus.prints("Failed to initialize NVML: Driver/library version mismatch", status=18)
    await deployer(yard)
    await submit(yard, "a")
    assert "version mismatch" in (await yard.state.records.get("a")).run_of("deploy").blocked_by
    assert await running(yard) == []


async def test_services_divide_their_device_and_one_that_sleeps_or_died_is_counted_right(
    yard, gpus, monkeypatch
):
    gpus.have(48, total_gb=48)
    monkeypatch.setenv("VLLM_SKIP_MODEL_NAME_VALIDATION", "1")
    a, b, c = (ServiceSpec(ServiceId(name, 1), **NEMO, max_model_len=288) for name in "abc")
    settings = yard.settings.model_copy(update={"engine": "vllm"})
    await finish_in(yard)
    async with open_serving(settings, yard.state.installation) as serving:
        for spec in (a, b):
            await serving.apply(spec)
            seen = inside((await serving.wait_ready(spec)).endpoint)
        assert "VLLM_SKIP_MODEL_NAME_VALIDATION" not in seen["env"]
        assert [found.devices for found in await serving.services()] == [0.5, 0.5]

        os.kill(seen["pid"], signal.SIGKILL)
        await eventually(lambda: is_gone(seen["pid"]))
        with pytest.raises(NoRoomError) as refusal:
            await serving.apply(c)
        assert refusal.value.in_the_way == [a.id, b.id]
        assert [found.devices for found in await serving.services()] == [1, 0]
        await serving.sleep(b.id)
        await serving.apply(c)
        with pytest.raises(NoRoomError) as refusal:
            await serving.apply(b)
        assert refusal.value.in_the_way == [a.id, c.id]
