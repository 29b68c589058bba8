"""The gateway's metrics for each model."""

import uuid

import pytest
from prometheus_client import REGISTRY

from modelyard.services.gateway.traffic import OTHERS, Traffic
from tests.gateway.harness import HELLO
from tests.vllm_standin import Fault
from tests.waiting import eventually


@pytest.fixture
def name():
    """The registry outlives a test."""
    return f"m{uuid.uuid4().hex[:8]}"


def value(metric, model, **labels):
    return REGISTRY.get_sample_value(f"modelyard_model_{metric}", {"model": model, **labels})


def tokens(model):
    return [value("tokens_total", model, kind=kind) for kind in ("prompt", "completion")]


async def test_requests_their_time_and_their_tokens_are_counted_on_every_way_in(site, name):
    await site.deploy(name)
    chat = {"model": name, "messages": [{"role": "user", "content": "Hello there"}]}
    text = {"model": name, "prompt": "One two three"}
    endpoint = site.nobody.at(await site.yard.state.router.url())
    answers = [
        await site.alice.post("/v1/chat/completions", chat),
        await site.alice.post("/v1/completions", text),
        await endpoint.post(f"/{name}/v1/completions", text),
    ]
    await eventually(lambda: value("requests_total", name, outcome="ok") == 3)
    told = [sum(it["usage"][f"{k}_tokens"] for it in answers) for k in ("prompt", "completion")]
    assert (tokens(name), value("request_seconds_count", name)) == (told, 3)

    streams = value("first_token_seconds_count", name)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    await site.alice.send("POST", "/v1/completions", text | streamed)
    await endpoint.send("POST", f"/{name}/v1/completions", text | streamed)
    await eventually(lambda: value("requests_total", name, outcome="ok") == 5)
    assert value("first_token_seconds_count", name) == streams + 2
    assert tokens(name)[0] == told[0] + sum(it["usage"]["prompt_tokens"] for it in answers[1:])


async def test_a_failure_is_counted_apart_and_an_unknown_name_not_at_all(site, name):
    server = await site.deploy(name)
    for status in (500, 400, 400):
        server.fault = Fault(status)
        await site.alice.send("POST", f"/models/{name}/chat", HELLO)
    await site.alice.send("POST", f"/models/{name}x/chat", HELLO)
    counts = [value("requests_total", name, outcome=it) for it in ("ok", "failed", "refused")]
    assert (counts, value("request_seconds_count", name)) == ([0, 1, 2], 0)
    assert value("requests_total", f"{name}x", outcome="refused") is None


@pytest.mark.parametrize(("idle_seconds", "kept", "others"), [(3600, "01", 3), (0, "34", 0)])
def test_the_number_of_series_is_bounded(name, idle_seconds, kept, others):
    traffic = Traffic(most=2, idle_seconds=idle_seconds)
    before = value("requests_total", OTHERS, outcome="ok") or 0
    for number in range(5):
        with traffic.meter(f"{name}{number}")():
            pass
    models = {it.labels.get("model", "") for each in REGISTRY.collect() for it in each.samples}
    assert {model for model in models if model.startswith(name)} == {name + at for at in kept}
    assert (value("requests_total", OTHERS, outcome="ok") or 0) - before == others
