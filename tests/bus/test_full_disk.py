"""A real nats-server on a small disk of its own, which fills up and then has room again."""

import asyncio
import contextlib
import json
import subprocess
from pathlib import Path

import pytest
import structlog

from modelyard import ModelyardError, Settings
from modelyard.bus.link import Link, telling_when_full
from modelyard.doctor.examination import examine
from modelyard.stack.children import NATS, Children
from modelyard.stack.nats import DiskWatch, start_nats
from modelyard.state import create_layout
from modelyard.state.durability import check_durability, check_room
from modelyard.system.processes import ProcessId, free_port
from modelyard.system.threads import off_loop
from modelyard.worker.probes import Health
from tests.nats_server import NatsServer
from tests.records import pending
from tests.waiting import eventually
from tests.yard import Yard

MORE_THAN_A_PAGE = json.dumps({"submission_id": "a", "padding": " " * 70_000}).encode()


@pytest.fixture
def disk(tmp_path):
    """A tmpfs in a mount namespace of its own, which is reached through the process in it."""
    (folder := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m disk "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root{folder}")


@contextlib.contextmanager
def full(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(17 * 2**20))
    yield
    (disk / "filler").unlink()


async def keep_submitting(yard):
    for number in range(20):  # until the files' last pages are full
        await yard.client.submit(f"org/during{number}")


async def test_a_full_disk_is_named_to_everyone_and_work_goes_on_with_room(
    nats_program, disk, tmp_path
):
    with NatsServer(nats_program, disk / "nats") as server:
        async with Yard(server.url, tmp_path / "home") as yard:
            await yard.start("manager")
            await yard.client.submit("org/before")
            health = Health(asyncio.Event(), yard.state.link)
            with full(disk), structlog.testing.capture_logs() as lines:
                write = asyncio.create_task(
                    yard.state.events.append("submission.audit", MORE_THAN_A_PAGE, message_id="a")
                )
                await eventually(lambda: "cannot store" in health.problems()[0])
                assert "NATS cannot store." in [line["event"] for line in lines]
                with pytest.raises(ModelyardError, match=r"cannot store.*Make room") as refused:
                    await keep_submitting(yard)
                assert refused.value.code == "bus_full"
                with pytest.raises(ModelyardError, match="cannot store"), telling_when_full():
                    await check_room(yard.state.link)  # as a request to the gateway
                findings = await examine(yard.settings, [], "gateway")
                assert any(
                    it.result == "failed" and "cannot store" in it.message for it in findings
                )
                assert await yard.state.records.get("org-before_v1")
            if yard.state.link.server_version != (2, 10):  # the one that goes on by itself
                server.kill()
                server.start()
            await write
            assert "cannot store" not in health.problems()[0]
            await yard.client.submit("org/after")
            await yard.drained()
            accepted = {event["model_repo"] for event in await yard.events("submission.created")}
            assert {record.model_repo for record in await yard.state.records.live()} == accepted


async def test_the_local_stack_restarts_a_server_that_has_started_on_a_full_disk(
    nats_program, disk, tmp_path
):
    settings = Settings(nats_server=nats_program).model_copy(update={"home": disk})
    children, watch = Children(tmp_path), DiskWatch(disk)

    async def restarted():
        await eventually(lambda: off_loop(children.restart_dead))

    try:
        url = await start_nats(settings, children)

        async def listens():
            with contextlib.suppress(ModelyardError):
                await (await Link.connect(settings, url, name="test")).close()
                return True

        await eventually(listens)
        async with Yard(url, tmp_path / "home") as yard:
            await yard.state.records.create(pending("a"))
            assert await watch.look(children) is None
            with full(disk):
                assert "is full" in await watch.look(children)
                reconnects = yard.state.link.reconnects
                await off_loop(lambda: ProcessId.of(children.pids[NATS]).end(5))
                await restarted()
                await eventually(lambda: yard.state.link.reconnects > reconnects)
                read = asyncio.create_task(yard.state.records.get("a"))  # which must not say None
                starting = asyncio.create_task(create_layout(yard.state.link, yard.settings))
                write = asyncio.create_task(
                    yard.state.events.append("submission.audit", MORE_THAN_A_PAGE, message_id="a")
                )
                await eventually(lambda: yard.state.link.full)
            assert "has room again" in await watch.look(children)
            await restarted()
            await asyncio.gather(write, starting)
            assert (await read).submission_id == "a"
            assert await yard.subjects() == ["submission.audit"]
            room, sync = await check_durability(yard.state.link, settings)
            assert (room.result, sync.result) == ("ok", "ok")
    finally:
        children.end(5)


@pytest.mark.parametrize(
    ("options", "said"),
    [({"sync_interval": "always"}, "syncs each write before"), ({}, "does not sync")],
)
async def test_doctor_reads_whether_a_server_syncs(nats_program, tmp_path, options, said):
    monitor, file = f"127.0.0.1:{free_port()}", tmp_path / "nats.conf"
    file.write_text(json.dumps({"http": monitor, "jetstream": options}, indent=1))
    with NatsServer(nats_program, tmp_path / "nats", "-c", file) as server:
        async with Yard(server.url, tmp_path / "home") as yard:

            async def about_syncing(url):
                settings = yard.settings.model_copy(update={"nats_monitor_url": url})
                return (await check_durability(yard.state.link, settings))[1].message

            assert said in await about_syncing(f"http://{monitor}")
            assert "set nats_monitor_url" in await about_syncing(None)
            assert "does not answer as NATS" in await about_syncing(f"http://{monitor}/other")
