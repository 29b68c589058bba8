import asyncio
import contextlib

import pytest

from modelyard import Client, ModelyardError
from modelyard.system.processes import free_port
from modelyard.system.tasks import stop
from tests.nats_server import NatsServer
from tests.waiting import eventually


async def test_a_reader_misses_and_repeats_nothing_across_a_server_restart(yard, nats_server):
    async def append(number):
        await yard.state.events.append("submission.audit", b"%d" % number, message_id=str(number))

    for number in range(600):
        await append(number)
    seen = []
    async with contextlib.aclosing(yard.state.events.read(follow=True)) as messages:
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


@pytest.mark.parametrize("turns", range(6))
async def test_a_reader_outlives_a_connection_lost_just_as_a_message_comes(
    yard, monkeypatch, turns
):
    """The loss is signalled so many turns of the event loop after the message."""
    connection, loop = yard.state.link.nats, asyncio.get_running_loop()
    process = connection._process_msg

    def lose(left):
        loop.call_soon(lose, left - 1) if left else connection._notify_connection_lost()

    async def process_and_lose(sid, subject, reply, data, headers):
        await process(sid, subject, reply, data, headers)
        if data == b"first":
            monkeypatch.undo()
            lose(turns)

    monkeypatch.setattr(connection, "_process_msg", process_and_lose)
    await yard.publish("submission.created", b"first")
    seen = []

    async def read():
        async for message in yard.state.events.read(follow=True):
            seen.append(message.data)  # noqa: PERF401 - the test watches it grow

    reader = asyncio.create_task(read())
    await eventually(lambda: seen)
    await yard.publish("submission.created", b"second")
    await eventually(lambda: len(seen) == 2 or reader.done())
    await stop([reader])
    assert seen == [b"first", b"second"]
