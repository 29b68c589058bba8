"""A service has an identity of its own, and goes with its last user."""

from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.schemas.service import ServiceId
from modelyard.schemas.wanted import wanted_services
from tests import records
from tests.deployer.deploying import deployer, ready, running, said, submit
from tests.waiting import eventually

SERVICE = ServiceId("a", 1)


def guest(name, endpoint=records.ENDPOINT):
    """A deployed record that counts on the service that was made for `a`."""
    record = records.deployed(name).model_copy(update={"endpoint": endpoint})
    return with_ledger(record, service=SERVICE, outbox=())


def test_records_go_in_and_the_wanted_services_come_out_with_their_users():
    profiled = records.checked().model_copy(update={"evaluations": ("profile",)})
    quantized = records.after(records.pending("a"), records.quantized())
    given = [
        records.after(quantized, records.ready(), profiled),
        guest("b"),
        records.pending("too-early"),
        records.after(records.pending("failed"), records.quantized(), records.failure("deploy")),
        with_ledger(records.deployed("from-0-1-0"), service=None),
    ]
    assert wanted_services(given) == {
        SERVICE: {"a": records.ENDPOINT, "b": records.ENDPOINT},
        ServiceId("a", 1, 1): {"a": None},
        ServiceId("from-0-1-0", 1): {"from-0-1-0": records.ENDPOINT},
    }


async def test_a_service_keeps_its_slot_and_its_process_until_its_last_user_has_left(yard):
    await deployer(yard, max_services=1)
    await yard.start("deleter", sweep_seconds=0.05, orphan_grace_seconds=0)
    await submit(yard, "a")
    await yard.state.records.create(guest("b", (await ready(yard, "a")).endpoint))
    await yard.state.services.join(SERVICE, "b")

    await yard.client.teardown("a", wait=True)
    await submit(yard, "c")
    assert (await running(yard), await yard.state.services.wanting(SERVICE)) == (["a"], ["b"])
    assert not await said(yard, "a", "The inference service is gone.")

    await yard.client.teardown("b", wait=True)
    await ready(yard, "c")
    assert await running(yard) == ["c"]
    assert await yard.state.services.table.get(SERVICE.place) is None


async def test_a_running_service_with_no_stored_users_is_taken_over(yard):
    await deployer(yard)
    await submit(yard, "a")
    await ready(yard, "a")
    await yard.state.services.forget(SERVICE)
    await yard.start("deleter", orphan_grace_seconds=0)
    usage = await eventually(lambda: yard.state.services.table.get(SERVICE.place))
    assert (usage.id, usage.users, await running(yard)) == (SERVICE, ("a",), ["a"])
