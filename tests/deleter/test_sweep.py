"""The sweep on one machine. Its services are real processes, which never get as far as loading."""

import pytest

from modelyard.errors import BlockedError
from modelyard.schemas.events import SubmissionDeactivate, SubmissionTeardown, SubmissionTorndown
from modelyard.schemas.service import ServiceId
from modelyard.services.deleter.removal import Remover
from modelyard.services.deleter.sweep import OrphanSweep
from modelyard.serving import ServiceSpec
from modelyard.serving.backends import open_serving
from modelyard.stores.opening import open_store
from tests.artifacts import finish
from tests.records import ARTIFACT, FACTS, after, deployed, pending


@pytest.fixture
async def remover(yard):
    installation = yard.state.installation
    async with (
        open_serving(yard.settings, installation) as serving,
        open_store(yard.settings, installation) as store,
    ):
        yield Remover(serving, store, yard.state.artifacts, yard.state.services)


@pytest.fixture
async def _weights(yard):
    for installation in (yard.state.installation, "another"):
        async with open_store(yard.settings, installation) as store:
            await finish(store, ARTIFACT.key, {})


async def start(serving, name, generation=1):
    await serving.apply(ServiceSpec(ServiceId(name, generation), ARTIFACT, FACTS, 64))


async def names(serving):
    return sorted(found.id.submission_id for found in await serving.services())


@pytest.mark.usefixtures("_weights")
async def test_only_this_installations_unwanted_services_are_swept(yard, remover):
    await yard.state.records.create(deployed("wanted"))
    await yard.state.records.create(after(deployed("inactive"), SubmissionDeactivate(sequence=2)))
    async with open_serving(yard.settings, "another") as foreign:
        await start(foreign, "foreign")
        for name in ("wanted", "inactive", "unknown"):
            await start(remover.serving, name)
        await OrphanSweep(yard.state, remover, grace_seconds=3600).run()
        assert await names(remover.serving) == ["unknown", "wanted"]
        await OrphanSweep(yard.state, remover, grace_seconds=0).run()
        assert await names(remover.serving) == ["wanted"]
        assert await names(foreign) == ["foreign"]


@pytest.mark.usefixtures("_weights")
async def test_a_disk_that_cannot_be_written_blocks_a_deploy_until_it_can(yard, remover):
    in_the_way = yard.settings.home / "services"
    in_the_way.parent.mkdir(parents=True, exist_ok=True)
    in_the_way.write_text("A file where the folder of the services should be.")
    with pytest.raises(BlockedError, match=r"services/.* cannot be used: Not a directory"):
        await start(remover.serving, "a")
    in_the_way.unlink()
    await start(remover.serving, "a")
    assert await names(remover.serving) == ["a"]


@pytest.mark.usefixtures("_weights")
async def test_a_late_deployer_or_deleter_cannot_touch_a_later_generation(remover):
    await start(remover.serving, "a", generation=2)
    await start(remover.serving, "a", generation=1)
    await remover.serving.delete(ServiceId("a", 1))
    assert [found.id for found in await remover.serving.services()] == [ServiceId("a", 2)]


async def test_artifacts_that_nobody_uses_are_swept(yard, remover):
    artifacts, store = yard.state.artifacts, remover.store
    gone = after(deployed("gone"), SubmissionTeardown(sequence=2), SubmissionTorndown(generation=1))
    await yard.state.records.create(gone)
    await yard.state.records.create(deployed("here"))
    await yard.state.records.create(pending("busy"))
    used = await artifacts.join(ARTIFACT.digest, "here", 1)
    given_up = await artifacts.join("givenup", "here", 1)
    begun = await artifacts.join("begun", "busy", 1)
    joined_late = await artifacts.join("late", "gone", 1)
    written_late = await artifacts.join("retired", "gone", 1)
    await artifacts.leave("retired", "gone", 1)
    for key in (used, given_up, begun, joined_late, written_late, "stray"):
        await store.write(key, "config.json", b"{}")
    await OrphanSweep(yard.state, remover, grace_seconds=3600).run()
    assert await store.keys() == {used, begun, "stray"}
    await OrphanSweep(yard.state, remover, grace_seconds=0).run()
    assert await store.keys() == {used, begun}
