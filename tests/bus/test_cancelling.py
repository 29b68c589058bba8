"""Python 3.11's `wait_for`, which nats-py uses, loses a cancellation that comes with the answer."""

import asyncio

import pytest
from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.system.tasks import stop


class Thing(BaseModel):
    pass


@pytest.mark.parametrize("key", ["present", "missing"])
async def test_a_cancellation_at_any_moment_of_a_read_ends_the_reader(yard, key):
    link = yard.state.link
    bucket = await link.jetstream.create_key_value(bucket="things")
    await bucket.put("present", b"{}")
    table = Table(link, "things", Thing)

    async def keep_reading():
        while True:
            await table.get(key)

    for turns in range(100):
        reader = asyncio.create_task(keep_reading())
        for _ in range(turns):
            await asyncio.sleep(0)
        reader.cancel()
        _, alive = await asyncio.wait([reader], timeout=5)
        await stop(alive)
        assert not alive


async def test_a_cancelled_task_can_still_clean_up(yard):
    link, answers = yard.state.link, []

    async def clean_up_when_cancelled():
        try:
            asyncio.current_task().cancel()
            await asyncio.sleep(60)
        finally:
            answers.append(await link.patiently(link.jetstream.account_info))

    await asyncio.wait([asyncio.create_task(clean_up_when_cancelled())])
    assert len(answers) == 1
