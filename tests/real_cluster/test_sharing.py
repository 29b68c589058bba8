"""Variants, adapters and sleep, in a real pod."""

from tests.real_cluster.installation import MODELS, names, until
from tests.tiny_models import build_adapter


def test_two_variants_and_two_adapters_share_a_pod_that_sleeps_and_is_woken_by_a_chat(
    yard, hub, tiny_llama, tmp_path
):
    hub.publish("tiny/lora", build_adapter(tmp_path / "published", tiny_llama, seed=1))
    uploaded = build_adapter(tmp_path / "uploaded", tiny_llama, seed=2)
    yard.install()
    yard.deploy("tiny/first", "cool", "--set=temperature=0.5")
    yard.deploy("tiny/first", "warm", "--set=temperature=1.2")
    yard.deploy("tiny/lora", "published", "--base-model=tiny/first")
    yard.deploy(uploaded, "uploaded", "--base-model=tiny/first")
    everyone = ["cool", "warm", "published", "uploaded"]

    until(lambda: len(yard.model_pods()) == 1)  # the first had no room for adapters
    (pod,) = yard.model_pods()
    services = {yard.record(name)["service"]["name"] for name in everyone}
    assert services == {pod["metadata"]["labels"]["modelyard/service"]}
    cool, warm, *adapted = texts = [yard.greedy(name) for name in everyone]
    assert cool == warm
    assert len({cool, *adapted}) == 3

    yard.upgrade({"settings": {"sleep_after_seconds": 20}})
    until(lambda: not yard.model_pods())
    assert [each["spec"]["replicas"] for each in yard.things("deployments", MODELS)] == [0]
    until(lambda: all(yard.record(name)["service"]["asleep"] for name in everyone), 60)
    assert [record["status"] for record in yard.cli("list")] == ["deployed"] * 4

    assert yard.cli("chat", "uploaded", "Hello!")
    woken = names(yard.model_pods())
    assert len(woken) == 1
    assert [yard.greedy(name) for name in everyone] == texts
    assert names(yard.model_pods()) == woken
