"""Requests whose pod goes. Behind a Service, another connection may reach another replica."""

import asyncio
import ctypes
import socket
import struct
from functools import partial

import pytest

from modelyard.errors import TemporaryError
from modelyard.inference.completions import UNREACHABLE, CompletionsClient, Delta
from modelyard.inference.request import CompletionRequest
from modelyard.schemas.prompting import GenerationParams
from modelyard.serving import adapters
from modelyard.system import connections
from tests.gateway.harness import HELLO, Site
from tests.vllm_standin import Fault, VllmStandin
from tests.waiting import eventually

_ATTACH_FILTER, _DETACH_FILTER = 26, 27
_KEEP_NOTHING = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
DROP, AWAY = Fault(drop=True), Fault(503, "The engine does not answer.")
REPLY = "Good morning to you."
on_linux = pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="Pods run on Linux.")


def vanish(end):
    """Have the kernel discard whatever reaches this socket, as for a node that has lost power."""
    program = struct.pack("HP", 1, ctypes.addressof(_KEEP_NOTHING))
    end.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)


def first(*faults):
    return lambda number, _: faults[number] if number < len(faults) else None


def ask(**params):
    return CompletionRequest(
        "Hi", GenerationParams(**{"best_of": 1, "stopping_words": []} | params)
    )


async def streamed(client, heard=None):
    heard = [] if heard is None else heard
    async for event in client.stream(ask()):
        heard += [event.text] if isinstance(event, Delta) else []
    return "".join(heard)


@pytest.fixture
async def server():
    async with VllmStandin(reply=REPLY) as server:
        yield server


@pytest.fixture
async def client(server):
    async with connections.open_session(pooled=False) as session:
        client = CompletionsClient(session, server.endpoint, "m", timeout=3600)
        client.retries = True
        yield client


@pytest.mark.parametrize("faults", [[DROP], [AWAY] * 3, [AWAY, Fault(502), AWAY]])
async def test_a_request_that_got_no_answer_is_sent_again(client, server, faults):
    async def whole():
        return (await client.complete(ask())).candidates[0].text

    attach = partial(adapters.refusal_of, server.endpoint, "m")
    for call, result in ((whole, REPLY), (partial(streamed, client), REPLY), (attach, None)):
        server.requests.clear()
        server.fault = first(*faults)
        assert (await call(), len(server.requests)) == (result, len(faults) + 1)


@pytest.mark.parametrize(("fault", "tries"), [(DROP, 2), (Fault(500), 1), (AWAY, 12)])
async def test_the_tries_are_bounded_and_a_request_ends_at_most_two_servers(
    client, server, fault, tries
):
    server.fault = fault
    with pytest.raises(TemporaryError):
        await client.complete(ask())
    assert len(server.requests) == tries


async def test_a_stream_is_sent_again_only_while_the_caller_has_heard_nothing(client, server):
    server.token_latency, heard = 0.01, []
    server.fault = first(
        Fault(drop=True, after=0), None, Fault(drop=True, after=2), Fault(drop=True, after=2)
    )
    assert await streamed(client) == REPLY
    with pytest.raises(TemporaryError) as lost:
        await streamed(client, heard)
    assert (lost.value.code, len(server.requests)) == (UNREACHABLE, 3)
    assert REPLY.startswith("".join(heard))

    cut_by_the_client = ask(stopping_words=list("12345"))  # so that it is read as a stream
    assert (await client.complete(cut_by_the_client)).candidates[0].text == REPLY
    assert len(server.requests) == 5


@on_linux
async def test_a_pod_that_vanishes_under_a_request_is_not_waited_for(client, server, monkeypatch):
    monkeypatch.setitem(connections._DEAD_PEER, "TCP_KEEPIDLE", 1)
    monkeypatch.setitem(connections._DEAD_PEER, "TCP_USER_TIMEOUT", 500)
    server.latency = lambda number, _: 0 if number else 3600
    asking = asyncio.create_task(client.complete(ask()))
    (connection,) = await eventually(lambda: server.connections)
    vanish(connection.get_extra_info("socket"))
    assert (await asyncio.wait_for(asking, 50)).candidates[0].text == REPLY


@on_linux
async def test_a_pod_that_takes_no_connection_is_not_waited_for(client, server, monkeypatch):
    monkeypatch.setattr(connections, "_CONNECT_SECONDS", 0.05)
    (listener,) = next(iter(server._runner.sites))._server.sockets
    vanish(listener)
    monkeypatch.setattr(connections, "_MOST_TRIES", 2)
    with pytest.raises(TemporaryError) as lost:
        await asyncio.wait_for(client.complete(ask()), 50)
    assert lost.value.code == UNREACHABLE

    again = connections.Tries.again

    async def with_the_replica_changed(tries, failure):
        listener.setsockopt(socket.SOL_SOCKET, _DETACH_FILTER, 0)
        tries.connect_seconds = 60
        return await again(tries, failure)

    monkeypatch.setattr(connections.Tries, "again", with_the_replica_changed)
    assert (await client.complete(ask())).candidates[0].text == REPLY


async def test_no_request_goes_by_the_connection_of_an_earlier_one(client, server):
    for _ in range(3):
        await client.complete(ask())
    assert len(server.connections) == 3


async def test_chats_and_endpoints_outlast_a_replica_and_a_machine_that_cannot_connect_says_so(
    yard,
):
    async with Site(yard) as site:
        server = await site.deploy("m_v1", reply=REPLY)
        endpoint = site.nobody.at(await yard.state.router.url())
        text = {"model": "m_v1", "prompt": "Hi"}
        for caller, path, body, drop in (
            (site.alice, "/models/m_v1/chat", HELLO, DROP),
            (endpoint, "/m_v1/v1/completions", text, DROP),
            (endpoint, "/m_v1/v1/completions", text | {"stream": True}, Fault(drop=True, after=0)),
        ):
            server.requests.clear()
            server.fault = first(AWAY, drop)
            answer = await caller.send("POST", path, body)
            assert (answer.status, "morning" in answer.text, len(server.requests)) == (200, True, 3)

        await server.stop()
        with pytest.raises(TemporaryError, match=r"This machine cannot connect .* set url and key"):
            await yard.client.chat("m_v1", "Hello")
