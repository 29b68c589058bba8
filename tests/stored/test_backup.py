"""The recipes of docs/backup.md."""

import asyncio
import contextlib
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from modelyard import ModelyardError
from modelyard.bus.streams import Stream
from modelyard.cli import app
from modelyard.state.requests import SourceToken
from modelyard.system.processes import free_port
from modelyard.worker import Service
from tests.gateway.harness import HELLO
from tests.nats_server import NatsServer
from tests.stored.folders import NEVER, RELEASES, calling, running, unpack
from tests.waiting import eventually
from tests.yard import Yard

PAGE = (Path(__file__).parents[2] / "docs/backup.md").read_text()


async def modelyard(yard, *arguments, **settings):
    """The command, for the NATS of this Yard."""
    settings["nats_url"] = yard.settings.nats_url.get_secret_value()
    environment = {f"MODELYARD_{name.upper()}": str(value) for name, value in settings.items()}
    result = await asyncio.to_thread(
        CliRunner().invoke, app, list(map(str, arguments)), env=environment, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


async def everything(yard):
    """Each message with its sequence and time, and each consumer's backlog."""
    link, found = yard.state.link, {}
    for stream in await link.jetstream.streams_info():
        found[stream.config.name] = [
            (each.metadata.sequence.stream, each.metadata.timestamp, each.subject, each.data)
            async for each in Stream(link, stream.config.name).read()
        ]
    consumers = await link.jetstream.consumers_info(yard.state.events.name)
    return found | {each.name: each.num_pending for each in consumers if each.config.durable_name}


async def test_a_home_folder_is_restored_at_another_path(tmp_path):
    original, copy = tmp_path / ".modelyard", tmp_path / "restored"
    contents = unpack(RELEASES[-1], original)
    async with running(original) as yard:
        await yard.start("deleter")
        await yard.client.teardown("pending", wait=True)
        before = await everything(yard)
    (original / "services" / "running").mkdir(parents=True)
    for command in re.findall(r"```sh\n(.*tar .*)\n```", PAGE):
        environment = os.environ | {"HOME": str(tmp_path)}
        subprocess.run(["sh", "-c", command], cwd=tmp_path, env=environment, check=True)
    original.rename(tmp_path / "lost")
    assert (tmp_path / "yard.tar.gz").stat().st_mode & 0o777 == 0o600
    assert not (copy / "services").exists()

    async with running(copy) as yard, calling(yard, contents["keys"]["alice"]) as alice:
        assert await everything(yard) == before
        old = contents["records"]["deployed"]["endpoint"]
        await yard.start_all("manager", "deployer", "gateway")
        await yard.until("deployed", lambda record: record.is_serving and record.endpoint != old)
        assert (await alice.get("/leaderboard"))["deployed"]["num_battles"] == 3
        assert (await alice.post("/models/deployed/chat", HELLO))["model_output"]


async def test_a_bus_is_restored_whole_on_another_nats_without_its_tokens(
    tmp_path, nats_server, yard
):
    home, file = tmp_path / "old", tmp_path / "yard.zip"
    unpack(RELEASES[-1], home)
    async with running(home) as old:
        for number in range(12):  # more than the server sends without an answer
            await old.state.events.append("model.scored", os.urandom(10**6), message_id=str(number))
        await old.state.source_tokens.create("key", SourceToken(token="hf_secret"))
        await old.state.leases.holding("a", lambda: modelyard(old, "backup", file), busy="")
        before = await everything(old)
    assert file.stat().st_mode & 0o777 == 0o600
    assert not [name for name in zipfile.ZipFile(file).namelist() if re.search("token|lease", name)]

    await yard.state.link.jetstream.add_stream(name="foreign")
    assert "Restored" in await modelyard(yard, "restore", file, "--replace")
    async with Yard(nats_server.url, home, teardown_grace_seconds=NEVER) as new:
        left_out = {"KV_modelyard_tokens": [], "KV_modelyard_leases": [], "foreign": []}
        assert await everything(new) == before | left_out
        assert new.state.installation == old.state.installation
        await new.start_all("manager", "deleter")
        assert (await new.client.teardown("inactive", wait=True)).status == "torndown"


async def test_a_copy_during_which_something_was_written_is_not_kept(yard, tmp_path, monkeypatch):
    file, snapshot, writes = tmp_path / "yard.zip", Stream.snapshot, iter(range(4))

    async def disturbed(stream):
        async for chunk in snapshot(stream):
            yield chunk
        if stream.name == yard.state.events.name and next(writes, None) is not None:
            await stream.link.jetstream.publish("submission.audit", b"{}")

    monkeypatch.setattr(Stream, "snapshot", disturbed)
    file.write_text("the earlier backup")
    with pytest.raises(ModelyardError, match="changed during each of 3 copies"):
        await modelyard(yard, "backup", file)
    assert file.read_text() == "the earlier backup"
    assert '"modelyard_events": 4' in await modelyard(yard, "backup", file, "--json")
    assert not list(tmp_path.glob(".partial*"))


async def test_a_restore_that_cannot_be_right_deletes_nothing(yard, tmp_path):
    file, bad = tmp_path / "yard.zip", tmp_path / "bad.zip"
    await yard.publish("submission.audit", {})
    await modelyard(yard, "backup", file)
    whole, before = file.read_bytes(), await everything(yard)

    with pytest.raises(ModelyardError, match="add --replace"):
        await modelyard(yard, "restore", file)
    with pytest.raises(ModelyardError, match="No such file"):
        await modelyard(yard, "restore", bad, "--replace")
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    for content, said in ((whole[:-100], "cut short"), (flipped, "is damaged"), (b"", "cut short")):
        bad.write_bytes(content)
        with pytest.raises(ModelyardError, match=said):
            await modelyard(yard, "restore", bad, "--replace")
    await yard.start("manager", Service([]))
    with pytest.raises(ModelyardError, match="The manager runs on this NATS"):
        await modelyard(yard, "restore", file, "--replace")
    assert await everything(yard) == before


async def test_a_backup_moves_from_one_server_to_three_and_back(
    yard, nats_server, nats_program, tmp_path
):
    await yard.publish("submission.audit", {})
    before, file = await everything(yard), tmp_path / "yard.zip"
    await modelyard(yard, "backup", file)
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    with contextlib.ExitStack() as servers:
        for name, route in zip("abc", routes, strict=True):
            peers = ("--cluster_name", "three", "--cluster", route, "--routes", ",".join(routes))
            url = servers.enter_context(
                NatsServer(nats_program, tmp_path / name, "--name", name, *peers)
            ).url
        three = Yard(url, tmp_path)

        async def restored():
            with contextlib.suppress(ModelyardError):  # until the three have found each other
                return await modelyard(three, "restore", file, "--replace", nats_replicas=3)

        await eventually(restored)
        async with three:
            streams = await three.state.link.jetstream.streams_info()
            assert {stream.config.num_replicas for stream in streams} == {3}
            await modelyard(three, "backup", file)
    await modelyard(yard, "restore", file, "--replace")
    async with Yard(nats_server.url, tmp_path) as one:
        assert await everything(one) == before
