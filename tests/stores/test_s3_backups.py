"""Backups in a real S3, as the chart's CronJob takes them and its Job restores them."""

import pytest

from modelyard import Settings
from modelyard.errors import PermanentError
from modelyard.stores.opening import open_store
from modelyard.stores.s3.backups import open_backups
from tests.cluster.chart import container_of, render
from tests.nats_server import NatsServer
from tests.records import deployed
from tests.stack_process import Home
from tests.yard import Yard

OLD = ("20200101T000000Z.zip", "20200102T000000Z.zip")


@pytest.fixture
def where(s3):
    where = s3.settings()
    s3.client.create_bucket(Bucket=where["s3_bucket"])
    return where


def put(s3, where, *paths):
    for path in paths:
        s3.client.put_object(Bucket=where["s3_bucket"], Key=path, Body=path.encode())


async def test_the_charts_commands_carry_an_installation_to_an_empty_nats(
    s3, where, yard, nats_server, nats_program, tmp_path
):
    bucket, installation = where["s3_bucket"], yard.state.installation
    folder = f"modelyard/backups/{installation}/"
    not_ours = [f"modelyard/backups/i0123456789ab/{OLD[0]}", f"{folder}notes.txt"]
    put(s3, where, *not_ours, *(folder + name for name in OLD))
    await yard.state.records.create(deployed("a"))
    async with open_store(Settings(home=tmp_path, **where), installation) as store:
        await store.write("weights", "config.json", b"{}")

    nightly = render(s3={"bucket": bucket}, backup={"enabled": True, "keep": 2})
    home = Home(tmp_path / "pod", nats_url=nats_server.url, **where)
    said = (await home.run(*container_of(nightly, "backup")["command"][1:])).stderr
    stored = said.split(f"s3://{bucket}/")[1].strip()
    kept = {path for path in s3.objects(bucket) if "backups" in path}
    assert kept == {*not_ours, folder + OLD[1], stored}

    restoring = render(restore={"from": f"s3://{bucket}/{folder}"})
    with NatsServer(nats_program, tmp_path / "empty") as empty:
        home = Home(tmp_path / "pod", nats_url=empty.url, **where)
        await home.run(*container_of(restoring, "restore")["command"][1:])
        assert list(home.path.iterdir()) == []
        async with (
            Yard(empty.url, tmp_path / "new", **where) as new,
            open_store(new.settings, new.state.installation) as store,
        ):
            assert await new.state.records.get("a") == await yard.state.records.get("a")
            assert await store.keys() == {"weights"}


async def test_a_restore_takes_the_newest_backup_and_never_guesses_the_installation(
    s3, where, tmp_path
):
    async def fetched(path):
        (tmp_path / "file").unlink(missing_ok=True)
        async with open_backups(f"s3://{where['s3_bucket']}/{path}", Settings(**where)) as backups:
            await backups.fetch(tmp_path / "file")
        return (tmp_path / "file").read_text()

    put(s3, where, *(f"b/one/{name}" for name in OLD), "b/one/notes.txt", f"b2/two/{OLD[0]}")
    assert await fetched("b") == await fetched("b/one/") == f"b/one/{OLD[1]}"
    assert await fetched(f"b/one/{OLD[0]}") == f"b/one/{OLD[0]}"
    with pytest.raises(PermanentError, match=r"There is no backup at s3://\w+/c\."):
        await fetched("c")
    put(s3, where, f"b/two/{OLD[0]}")
    with pytest.raises(PermanentError, match=f"2 installations.*one/{OLD[1]}.*two/{OLD[0]}"):
        await fetched("b")
