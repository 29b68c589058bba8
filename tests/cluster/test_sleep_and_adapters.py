"""Services that sleep and take adapters, with their pods run as processes."""

import asyncio
import json
from dataclasses import replace

import aiohttp
import pytest

from modelyard.errors import BlockedError, PermanentError
from modelyard.schemas.events import ServiceWanted
from modelyard.services.deployer import sleeping, starting
from modelyard.serving import ServiceSpec
from modelyard.stores.integrity import DamagedArtifactError
from tests import records
from tests.cluster.cluster import BOTH, DEPLOYMENT
from tests.serving.behaviour import SHARED, SleepAndAdapters, answer
from tests.stores.s3_server import ROOT_KEYS
from tests.waiting import eventually

SPEC = ServiceSpec(SHARED, records.ARTIFACT, records.FACTS, 128)


class InPods(SleepAndAdapters):
    @pytest.fixture
    async def store(self, cluster):
        async with cluster.store() as store:
            yield store

    @pytest.fixture
    async def deploying(self, cluster, s3):
        self.standin, cluster.standin.s3 = cluster.standin, s3
        metadata = {"name": "modelyard-s3", "namespace": cluster.namespace}
        secret = {"apiVersion": "v1", "kind": "Secret", "stringData": ROOT_KEYS}
        cluster.plane.apply(secret | {"metadata": metadata})
        async with cluster.serving(
            "deployer", pod_s3_secret="modelyard-s3", gpus_per_replica=0
        ) as serving:
            yield serving

    @pytest.fixture
    async def deleting(self, cluster):
        async with cluster.serving("deleter") as serving:
            yield serving

    async def until_nothing_is_left_of(self, key):
        (pod,) = self.standin.running.values()
        await eventually(lambda: not list(pod.adapters.rglob(key)))


class TestKServe(InPods):
    """With KServe's own downloader. The chart's pods have ours."""


@DEPLOYMENT
class TestDeployment(InPods):
    async def test_a_pod_fetches_only_finished_adapters_of_its_own_base_and_passes_streams_on(
        self, deploying, store, spec, adapter
    ):
        await deploying.apply(spec)
        endpoint = (await deploying.wait_ready(spec)).endpoint
        with pytest.raises(PermanentError, match="made for another base"):
            await deploying.attach(SHARED, endpoint, await adapter("x-0", 1, made_for="other"))
        await adapter("unfinished-0", 1)
        await store.remove("unfinished-0", "modelyard-manifest.json")
        for name in ("unfinished-0", spec.artifact.key, "../abc-0", ".fetched", ""):
            assert await answer(endpoint, name) == 404
        assert await answer(endpoint, None) == 400

        damaged = await adapter("damaged-0", 1)
        await store.write(damaged.key, "adapter_model.safetensors", b"other bytes")
        with pytest.raises(DamagedArtifactError, match=r"adapter_model\.safetensors"):
            await deploying.attach(SHARED, endpoint, damaged)

        key = (await adapter("unannounced-0", 1)).key
        (text,) = set(await asyncio.gather(*(answer(endpoint, key) for _ in range(4))))
        body = {"model": key, "prompt": "Hello", "temperature": 0, "ignore_eos": True}
        async with aiohttp.ClientSession(endpoint) as session:
            response = await session.post("/v1/completions", json=body | {"stream": True})
            *events, end = (await response.text()).replace("data: ", "").strip().split("\n\n")
            assert (await session.post("/v1/load_lora_adapter", json={})).status == 405
        streamed = "".join(json.loads(event)["choices"][0]["text"] for event in events)
        assert (streamed, end) == (text, "[DONE]")


async def test_a_wake_never_takes_the_status_from_before_the_sleep_for_ready(cluster):
    async with cluster.serving("deployer", stuck_seconds=0.01, service_replicas=3) as serving:
        await serving.apply(SPEC)
        await serving.wait_ready(SPEC)
        assert [found.devices for found in await serving.services()] == [3]
        cluster.standin.stops = False
        for cut_short in (serving.sleep(SHARED), serving.apply(SPEC)):
            with pytest.raises(BlockedError, match="was told to stop, and may still hold a GPU"):
                await cut_short

    cluster.standin.stops, cluster.standin.starts_pods = True, False
    async with cluster.serving("deployer") as serving:
        await serving.apply(SPEC)
        (found,) = await serving.services()
        assert (found.asleep, found.devices) == (False, 0)
        cluster.standin.starts_pods = True
        await serving.wait_ready(SPEC)


@BOTH
async def test_a_newcomer_with_other_settings_does_not_replace_the_pods_of_a_service(cluster):
    async with cluster.serving("deployer") as serving:
        await serving.apply(SPEC)
        await serving.wait_ready(SPEC)
    async with cluster.serving("deployer", vllm_image="newer") as serving:
        await serving.apply(SPEC)
        await serving.sleep(replace(SHARED, key="another"))
        assert "newer" not in str(cluster.services())
        await serving.sleep(SHARED)
        assert cluster.pods() == {}
        await serving.apply(SPEC)
        await eventually(lambda: "newer" in str(cluster.pods()))


@pytest.fixture
def routed(monkeypatch):
    monkeypatch.setattr(sleeping, "QUIET_SECONDS", 0.5)
    monkeypatch.setattr(starting, "_SCHEDULER_SECONDS", 0)
    return {
        "endpoint_url": "http://127.0.0.1:9",
        "share_services": False,
        "max_backoff_seconds": 0.2,
    }


async def find_no_node(cluster, name):
    await eventually(lambda: cluster.standin.pod_of(name))
    full = {"type": "PodScheduled", "status": "False", "message": "1 Insufficient nvidia.com/gpu"}
    cluster.standin.set_pod(name, {"conditions": [full]})


@BOTH
async def test_a_pod_that_no_node_has_room_for_waits_until_a_service_is_idle(cluster, routed):
    await cluster.start("deployer", **routed)
    await cluster.deployed("idle_v1")
    service = (await cluster.yard.client.status("idle_v1")).ledger.service

    async def keep_using():
        while True:
            await cluster.yard.state.services.mark_used(service)
            await asyncio.sleep(0.05)

    using = asyncio.create_task(keep_using())
    cluster.standin.starts_pods = False
    await cluster.quantized("new_v1")
    await find_no_node(cluster, "new-v1")
    waiting = await cluster.yard.until("new_v1", lambda record: record.waits_for_room)
    assert "in use, among them idle_v1" in waiting.run_of("deploy").note
    using.cancel()

    idle = await cluster.yard.until("idle_v1", lambda record: record.is_asleep)
    await eventually(lambda: cluster.standin.pod_of("idle-v1") is None)
    assert (idle.status, cluster.services().keys()) == ("deployed", {"idle-v1", "new-v1"})
    cluster.standin.starts_pods = True
    await cluster.yard.until("new_v1", lambda record: record.stage == "check")


async def test_a_pod_that_fits_nowhere_fails_a_newcomer_and_never_a_sleeper(cluster, routed):
    yard, first = cluster.yard, await cluster.start("deployer", **routed)
    await cluster.deployed("old_v1")
    await first.stop()
    await cluster.start("deployer", **routed, deploy_timeout_seconds=4)
    cluster.standin.starts_pods = False
    await cluster.quantized("huge_v1")
    await find_no_node(cluster, "huge-v1")
    await yard.until("old_v1", lambda record: record.is_asleep)
    await eventually(lambda: cluster.standin.pod_of("old-v1") is None)

    await yard.state.records.commit("old_v1", ServiceWanted(generation=1))
    await find_no_node(cluster, "old-v1")
    failed = await yard.until("huge_v1", lambda record: record.status == "failed")
    assert failed.error.code == "unschedulable"
    waiting = await yard.until("old_v1", lambda record: record.waits_for_room)
    assert (waiting.status, waiting.starting_stage) == ("deployed", "wake")
    cluster.standin.starts_pods = True
    await yard.until("old_v1", lambda record: record.is_settled and not record.is_asleep)
