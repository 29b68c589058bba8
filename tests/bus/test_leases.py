import asyncio

import pytest

from modelyard.bus.leases import LeaseLostError
from modelyard.errors import BusyError
from tests.waiting import eventually
from tests.yard import Yard


async def test_a_lease_has_one_holder_and_is_free_right_after(yard):
    leases = yard.state.leases

    async def intrude():
        with pytest.raises(BusyError, match="Taken"):
            await leases.holding("job", pytest.fail, busy="Taken.")
        return await leases.is_held("job")

    assert await leases.holding("job", intrude, busy="")
    assert not await leases.is_held("job")


async def test_work_stops_when_its_lease_cannot_be_renewed(nats_server, tmp_path):
    async with Yard(nats_server.url, tmp_path, lease_seconds=1) as yard:
        leases = yard.state.leases
        holder = asyncio.create_task(leases.holding("job", asyncio.Event().wait, busy=""))
        await eventually(lambda: leases.is_held("job"))
        nats_server.kill()
        with pytest.raises(LeaseLostError):
            await holder
