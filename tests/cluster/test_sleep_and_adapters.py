"""InferenceServices that sleep and take adapters, with their pods run as processes."""

import asyncio
import json
from dataclasses import replace

import aiohttp
import pytest

from modelyard.errors import BlockedError, PermanentError
from modelyard.services.deployer import sleeping
from modelyard.serving import ServiceSpec
from tests import records
from tests.cluster.chart import pod_of
from tests.serving.behaviour import SHARED, SleepAndAdapters, answer
from tests.stores.s3_server import ROOT_KEYS
from tests.waiting import eventually

SPEC = ServiceSpec(SHARED, records.ARTIFACT, records.FACTS, 128)


class TestKServe(SleepAndAdapters):
    @pytest.fixture
    async def store(self, cluster):
        async with cluster.store() as store:
            yield store

    @pytest.fixture
    async def deploying(self, cluster, chart, s3):
        self.standin, cluster.standin.s3 = cluster.standin, s3
        metadata = {"name": "modelyard-s3", "namespace": cluster.namespace}
        secret = {"apiVersion": "v1", "kind": "Secret", "stringData": ROOT_KEYS}
        cluster.plane.apply(secret | {"metadata": metadata})
        variables = {v["name"]: v for v in pod_of(chart, "deployer")["containers"][0]["env"]}
        overrides = json.loads(variables["MODELYARD_PREDICTOR_OVERRIDES"]["value"])
        async with cluster.serving("deployer", predictor_overrides=overrides) as serving:
            yield serving

    @pytest.fixture
    async def deleting(self, cluster):
        async with cluster.serving("deleter") as serving:
            yield serving

    async def until_nothing_is_left_of(self, key):
        (pod,) = self.standin.running.values()
        await eventually(lambda: not list(pod.adapters.rglob(key)))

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


async def test_an_idle_service_gives_its_gpu_to_a_pod_that_no_node_has_room_for(
    cluster, monkeypatch
):
    monkeypatch.setattr(sleeping, "QUIET_SECONDS", 0.2)
    await cluster.start("deployer", endpoint_url="http://127.0.0.1:9", share_services=False)
    await cluster.deployed("idle_v1")
    cluster.standin.starts_pods = False
    await cluster.quantized("new_v1")
    await eventually(lambda: cluster.standin.pod_of("new-v1"))
    full = {"type": "PodScheduled", "status": "False", "message": "1 Insufficient nvidia.com/gpu"}
    cluster.standin.set_pod("new-v1", {"conditions": [full]})

    idle = await cluster.yard.until("idle_v1", lambda record: record.is_asleep)
    await eventually(lambda: cluster.standin.pod_of("idle-v1") is None)
    assert (idle.status, cluster.services().keys()) == ("deployed", {"idle-v1", "new-v1"})
    cluster.standin.starts_pods = True
    await cluster.yard.until("new_v1", lambda record: record.stage == "check")
