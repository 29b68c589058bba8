"""What only an S3 store has to get right, on a real server."""

import asyncio
import subprocess
import sys
import tracemalloc

import pytest

from modelyard import Settings
from modelyard.errors import BlockedError, TemporaryError
from modelyard.stores.opening import open_store
from modelyard.stores.s3.bucket import Bucket
from modelyard.system.processes import free_port
from modelyard.worker.checks import check_needs

MIB = 2**20
READ = ("s3:ListBucket", "s3:GetObject")
ABORT = ("s3:ListBucketMultipartUploads", "s3:AbortMultipartUpload")
POLICIES = {  # as docs/chart.md gives them
    "checker": READ,
    "quantizer": (*READ, *ABORT, "s3:PutObject", "s3:DeleteObject"),
    "deleter": ("s3:ListBucket", *ABORT, "s3:DeleteObject"),
}
SHARD = "modelyard/mine/m/shard"


@pytest.fixture
def settings(s3, tmp_path):
    return Settings(home=tmp_path / "home", s3_part_bytes=5 * MIB, s3_transfers=3, **s3.settings())


@pytest.fixture
async def store(settings):
    async with open_store(settings, "mine") as store:
        yield store


@pytest.fixture
def use_keys(monkeypatch):
    return lambda keys: [monkeypatch.setenv(name, value) for name, value in keys.items()]


@pytest.fixture
def on_part(monkeypatch):
    """Lets a test see, delay or break each part on its way to the real server."""

    def hook(around):
        real = Bucket.call

        async def call(self, operation, **arguments):
            request = real(self, operation, **arguments)
            return await (around(request) if operation == "upload_part" else request)

        monkeypatch.setattr(Bucket, "call", call)

    return hook


def file_of(folder, size):
    with (folder / "shard").open("wb") as file:
        file.truncate(size)
    return folder / "shard"


async def test_parts_go_side_by_side_in_bounded_memory(store, tmp_path, on_part):
    open_now, all_open = [], asyncio.Event()

    async def together(request):
        open_now.append(request)
        if len(open_now) == 3:
            all_open.set()
        await asyncio.wait_for(all_open.wait(), 30)
        assert len(open_now) <= 3
        answer = await request
        open_now.remove(request)
        return answer

    on_part(together)
    await store.write("m", "warm", b"")
    tracemalloc.start()
    try:
        await store.move_in("m", "shard", file_of(tmp_path, 80 * MIB))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (await store.files("m"))["shard"] == 80 * MIB
    assert peak < 40 * MIB


async def test_a_cancelled_upload_is_aborted(store, s3, settings, tmp_path, on_part):
    sent = asyncio.Event()

    async def then_hang(request):
        await request
        sent.set()
        await asyncio.Event().wait()

    on_part(then_hang)
    upload = asyncio.create_task(store.move_in("m", "shard", file_of(tmp_path, 11 * MIB)))
    await sent.wait()
    assert s3.uploads(settings.s3_bucket, SHARD)
    upload.cancel()
    await asyncio.wait([upload])
    assert (s3.uploads(settings.s3_bucket, SHARD), await store.files("m")) == ([], {})


@pytest.mark.parametrize("then", ["delete", "upload again"])
async def test_a_killed_workers_upload_is_found_and_aborted(
    store, s3, settings, tmp_path, on_part, monkeypatch, then
):
    async def die(request):
        await request
        monkeypatch.setattr(Bucket, "abort_uploads", lambda *_, **__: asyncio.sleep(0))
        raise SystemError

    on_part(die)
    with pytest.raises(SystemError):
        await store.move_in("m", "shard", file_of(tmp_path, 6 * MIB))
    monkeypatch.undo()
    assert s3.uploads(settings.s3_bucket, SHARD)
    assert (await store.keys(), await store.exists("m"), await store.files("m")) == (
        {"m"},
        True,
        {},
    )

    await (
        store.delete("m") if then == "delete" else store.move_in("m", "shard", tmp_path / "shard")
    )
    assert s3.uploads(settings.s3_bucket, SHARD) == []
    assert s3.objects(settings.s3_bucket) == ([] if then == "delete" else [SHARD])


async def test_a_listing_of_several_pages_is_whole(store):
    pages = []

    def two_to_a_page(params, **_):
        params["MaxKeys"] = 2
        pages.append(params)

    store._bucket._client.meta.events.register(
        "before-parameter-build.s3.ListObjectsV2", two_to_a_page
    )
    for name in "abcde":
        await store.write("m", name, b"")
        await store.write(name, "m", b"")
    assert (list(await store.files("m")), len(pages)) == (list("abcde"), 3)
    await store.delete("m")
    assert await store.keys() == set("abcde")


async def test_one_object_that_cannot_be_deleted_blocks_the_deletion(store, s3, settings, use_keys):
    for name in "abc":
        await store.write("m", name, b"x")
    use_keys(s3.keys_for("s3:*", denied_on=f"{settings.s3_bucket}/modelyard/mine/m/b"))
    async with open_store(settings, "mine") as limited:
        with pytest.raises(
            BlockedError, match=f"s3:DeleteObject on the bucket {settings.s3_bucket}"
        ):
            await limited.delete("m")
        assert await limited.exists("m")


async def test_a_missing_bucket_that_may_not_be_made_says_so(s3, settings, use_keys):
    use_keys(s3.keys_for(*POLICIES["quantizer"]))
    async with open_store(settings, "mine") as store:
        with pytest.raises(BlockedError, match=r"s3:CreateBucket .* Create the bucket"):
            await store.write("m", "a", b"x")


async def test_any_service_that_may_makes_a_missing_bucket(s3, settings, use_keys):
    use_keys(s3.keys_for(*READ))
    (found,) = await check_needs(["gateway"], settings, "mine")
    assert f"no bucket {settings.s3_bucket}" in found.message
    assert "s3:CreateBucket" in found.message
    use_keys(s3.keys_for(*READ, "s3:CreateBucket"))
    (found,) = await check_needs(["gateway"], settings, "mine")
    assert (found.result, s3.objects(settings.s3_bucket)) == ("ok", [])


@pytest.mark.parametrize("service", POLICIES)
async def test_each_documented_right_is_checked_and_no_other_is_needed(
    s3, settings, use_keys, service
):
    s3.client.create_bucket(Bucket=settings.s3_bucket)
    for left_out in (None, *POLICIES[service]):
        use_keys(s3.keys_for(*(action for action in POLICIES[service] if action != left_out)))
        (found,) = await check_needs([service], settings, "mine")
        assert found.result == ("failed" if left_out else "ok"), (left_out, found)
        assert left_out is None or f"{left_out} on" in found.message


async def test_a_bucket_that_keeps_deleted_weights_gets_a_warning(s3, settings):
    s3.client.create_bucket(Bucket=settings.s3_bucket)
    on = {"Status": "Enabled"}
    s3.client.put_bucket_versioning(Bucket=settings.s3_bucket, VersioningConfiguration=on)
    findings = await check_needs(["deleter"], settings, "mine")
    assert [(found.check, found.result) for found in findings][-1] == ("store: versions", "warning")


@pytest.mark.parametrize(
    ("secret", "code"), [("not-the-password", "store_unauthorized"), ("", "store_no_credentials")]
)
async def test_bad_keys_block_and_are_not_repeated(settings, use_keys, secret, code):
    use_keys({"AWS_SECRET_ACCESS_KEY": secret})
    with pytest.raises(BlockedError) as raised:
        async with open_store(settings, "mine") as store:
            await store.keys()
    assert raised.value.code == code
    assert "password" not in raised.value.message


async def test_a_server_that_is_away_is_never_taken_for_an_empty_one(settings, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    away = settings.model_copy(update={"s3_endpoint": f"http://127.0.0.1:{free_port()}"})
    async with open_store(away, "mine") as store:
        with pytest.raises(TemporaryError, match="does not answer"):
            await store.exists("m")


async def test_a_killed_workers_scratch_goes_and_a_live_ones_stays(store, settings):
    store.scratch("live").mkdir()
    script = (
        "import os, pathlib, sys; from modelyard.stores.s3.scratch import Scratch\n"
        "own = Scratch(pathlib.Path(sys.argv[1])); own.folder('dead').mkdir()\n"
        "os.kill(os.getpid(), 9)"
    )
    root = settings.home / "scratch"
    subprocess.run([sys.executable, "-c", script, root], check=False)
    assert sorted(folder.name for folder in root.glob("*/*")) == ["dead", "live"]
    async with open_store(settings, "mine"):
        assert [folder.name for folder in root.glob("*/*")] == ["live"]
