"""A model's pod with the real vLLM behind its adapter loader, and a real S3 server."""

import json

import pytest

from modelyard import Settings
from modelyard.serving import ServiceSpec, adapters
from modelyard.serving.kubernetes.template import render
from modelyard.stores.opening import open_store
from modelyard.system.processes import free_port
from tests.cluster.model_pod import CONTAINER, LOADER, ModelPod
from tests.predictor.harness import wait_until
from tests.real_vllm.servers import Vllm
from tests.records import ARTIFACT, FACTS
from tests.serving.behaviour import SHARED, answer, stored_adapter
from tests.stores.s3_server import ROOT_KEYS, running_s3
from tests.waiting import eventually

SPEC = ServiceSpec(SHARED, ARTIFACT, FACTS, 128, 16)


@pytest.fixture
def settings(tmp_path):
    keys = [{"name": name, "value": value} for name, value in ROOT_KEYS.items()]
    with running_s3(tmp_path) as s3:
        yield Settings(
            serving="kserve",
            repair_seconds=0.2,
            predictor_overrides={"containers": [{"name": LOADER, "env": keys}]},
            **s3.settings(),
        )


async def test_a_new_replica_loads_adapters_unasked_and_never_has_the_base_answer_for_one(
    settings, tiny_llama, tmp_path
):
    predictor, port = render(SPEC, settings, "i1")["spec"]["predictor"], free_port()
    async with open_store(settings, "i1") as store:
        await store.check("write")  # which makes the bucket
        for key, seed, rank in (("one-0", 1, 4), ("two-0", 2, 16), ("wide-0", 3, 32)):
            await stored_adapter(store, tmp_path / "loras", tiny_llama, key, seed, rank=rank)
        with ModelPod(predictor, tiny_llama, tmp_path / "pod", port, real_vllm=True) as pod:
            vllm = Vllm(pod.processes[CONTAINER], port, pod.log(CONTAINER))
            wait_until(lambda: vllm.health() == 200, seconds=600)
            names = (SPEC.served_name, "one-0", "two-0")
            texts = [await answer(vllm.endpoint, name) for name in names]
            assert (len(set(texts)), set(map(type, texts))) == (3, {str})
            assert await answer(vllm.endpoint, "nobody-0") == 404

            words = await adapters.refusal_of(vllm.endpoint, "wide-0")
            refusal = adapters.refused("wide-0", words, vllm.log.read_text())
            assert "rank 32 is greater than max_lora_rank 16" in refusal.message

            def is_unloaded():
                with vllm.open("/v1/models") as listed:
                    return "one-0" not in [model["id"] for model in json.load(listed)["data"]]

            assert not is_unloaded()
            await store.delete("one-0")
            await eventually(is_unloaded)
            assert [await answer(vllm.endpoint, n) for n in names] == [texts[0], 404, texts[2]]
