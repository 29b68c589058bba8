"""A gateway that is told to stop, as in an upgrade, loses no chat."""

import asyncio

import aiohttp
import pytest

from tests.gateway.harness import HELLO
from tests.waiting import eventually

CHAT = "/models/a/chat"


async def test_a_stopping_gateway_answers_on_and_sends_its_callers_away(site, monkeypatch):
    monkeypatch.setattr("modelyard.services.gateway.drain._QUIET_SECONDS", 3600)
    server = await site.deploy("a")
    url, replica = await site.start_gateway(stop_grace_seconds=3600)
    caller = site.admin.at(url)
    assert "Connection" not in (await caller.send("POST", CHAT, HELLO)).headers

    server.latency = 0.3
    open_chat = asyncio.create_task(caller.send("POST", CHAT, HELLO))
    await eventually(lambda: len(server.requests) == 2)
    replica.stopping.set()
    answers = [await open_chat, await caller.send("POST", CHAT, HELLO)]
    assert [answer.status for answer in answers] == [200, 200]
    assert answers[1].headers["Connection"] == "close"

    latecomer = (await site.new_key("carol")).at(url)
    assert (await latecomer.get("/me"))["name"] == "carol"


async def test_a_chat_that_hangs_holds_a_stopping_gateway_only_for_the_grace(site):
    server = await site.deploy("a")
    server.latency = 3600
    url, replica = await site.start_gateway(stop_grace_seconds=0.4)
    chat = asyncio.create_task(site.admin.at(url).send("POST", CHAT, HELLO))
    await eventually(lambda: server.requests)
    await asyncio.wait_for(replica.stop(), 60)
    with pytest.raises(aiohttp.ClientError):
        await chat


async def test_a_watch_does_not_hold_a_stopping_gateway(site, monkeypatch):
    monkeypatch.setattr("modelyard.services.gateway.drain._QUIET_SECONDS", 0.1)
    url, replica = await site.start_gateway(stop_grace_seconds=3600)
    async with site.admin.at(url).open("GET", "/events") as watch:
        assert watch.status == 200
        await asyncio.wait_for(replica.stop(), 60)
