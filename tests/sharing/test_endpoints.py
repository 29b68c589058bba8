"""A record's endpoint answers under the submission's id, with no key, wherever it is served."""

import json
import socket
from urllib.parse import urljoin, urlsplit

from tests.waiting import eventually


async def test_an_endpoint_answers_under_its_own_id_and_no_other(farm, yard):
    await farm.start()
    a, b = await farm.deploy("a"), await farm.deploy("b")
    assert (await farm.ask(a))["model"] == "a"
    assert (await (await farm.post(b, model=None)).json())["model"] == "b"
    event = await (await farm.post(b, stream=True)).content.readline()
    assert json.loads(event.removeprefix(b"data: "))["model"] == "b"
    for other in ("b", a.ledger.service.key):
        assert (await farm.post(a, model=other)).status == 404
    listed = await (await farm.session.get(f"{a.endpoint}/v1/models")).json()
    assert [model["id"] for model in listed["data"]] == ["a"]

    pathless = urljoin(a.endpoint, "/v1/completions")
    answer = await farm.session.post(pathless, json={"model": "a", "prompt": "Hello"})
    assert (await answer.json())["model"] == "a"
    assert (await farm.session.post(f"{a.endpoint}/v1/unload_lora_adapter")).status == 404
    for body in (b"[]", b"{", b"\xff\xff\xff"):
        assert (await farm.session.post(f"{a.endpoint}/v1/completions", data=body)).status == 400


async def test_traffic_straight_to_an_endpoint_counts_as_use(farm, yard):
    await farm.start()
    record = await farm.deploy("a")
    assert await yard.state.activity.last_request("a") is None
    await farm.ask(record)
    await eventually(lambda: yard.state.activity.last_request("a"))


async def test_an_endpoint_outlasts_its_gateway_and_moves_if_its_port_is_taken(farm, yard):
    await farm.start()
    record = await farm.deploy("a")
    await farm.gateway.stop()
    await farm.start_gateway()
    assert await farm.weights_of(record) == "abc-0"

    await farm.gateway.stop()
    with socket.create_server(("127.0.0.1", urlsplit(record.endpoint).port)):
        await farm.start_gateway()
        moved = await yard.until("a", lambda now: now.endpoint != record.endpoint)
    assert await farm.weights_of(moved) == "abc-0"


async def test_an_awake_model_answers_while_the_bus_is_away(farm, nats_server):
    await farm.start()
    record = await farm.deploy("a")
    await farm.admin.get("/me")  # which has the gateway catch up
    for replica in farm.replicas.values():
        await replica.stop()
    nats_server.kill()
    try:
        assert await farm.weights_of(record) == "abc-0"
    finally:
        nats_server.start()

    async def is_back():
        return (await farm.admin.send("GET", "/me")).status == 200

    await eventually(is_back)
    await farm.yard.state.records.get("a")
