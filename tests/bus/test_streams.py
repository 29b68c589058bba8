import asyncio
import contextlib

import pytest

from modelyard import Client, ModelyardError
from modelyard.processes import free_port
from tests.nats_server import NatsServer


async def test_a_reader_misses_and_repeats_nothing_across_a_server_restart(yard, nats_server):
    async def append(number):
        await yard.bus.events.append("submission.audit", b"%d" % number, message_id=str(number))

    for number in range(600):
        await append(number)
    seen = []
    async with contextlib.aclosing(yard.bus.events.read(follow=True)) as messages:
        async for message in messages:
            seen.append(int(message.data))
            if len(seen) == 300:
                nats_server.kill()
                await asyncio.to_thread(nats_server.start)
                await append(600)
            if seen[-1] == 600:
                break
    assert seen == list(range(601))


async def test_an_absent_server_is_named_without_its_token():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(ModelyardError, match=f"NATS at {address} does not answer") as raised:
        await Client(f"nats://sesame@{address}").list()
    assert "sesame" not in raised.value.message


async def test_a_wrong_token_is_told_from_an_absent_server(nats_program, tmp_path):
    server = NatsServer(nats_program, tmp_path, "--auth", "right")
    with server, pytest.raises(ModelyardError, match="refused the credentials"):
        await Client(f"nats://wrong@127.0.0.1:{server.port}").list()
