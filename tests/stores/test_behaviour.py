"""What every store does, on a folder and on a real S3 server."""

import random

import pytest

from modelyard import Settings
from modelyard.errors import TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.stores import CHUNK_BYTES
from modelyard.stores.folder import FolderStore
from modelyard.stores.integrity import DamagedArtifactError, damaged_files, fetch_whole
from modelyard.stores.manifests import read_manifest
from modelyard.stores.opening import open_store
from tests.artifacts import finish, flip_a_bit

MIB = 2**20
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


@pytest.fixture(params=["folder", "s3"])
def settings(request, tmp_path, s3):
    where = s3.settings() if request.param == "s3" else {}
    return Settings(home=tmp_path / "home", s3_part_bytes=5 * MIB, **where)


@pytest.fixture
async def store(settings):
    async with open_store(settings, "mine") as store:
        yield store


async def test_an_empty_store_has_nothing_and_deletes_without_complaint(store):
    await store.delete("m")
    await store.remove("m", "config.json")
    assert await store.read("m", "config.json") is None
    with pytest.raises(TemporaryError):
        await anext(store.stream("m", "config.json", 0))
    assert (await store.keys(), await store.files("m"), await store.exists("m")) == (
        set(),
        {},
        False,
    )


async def test_a_small_file_is_written_replaced_and_removed(store):
    await store.write("m", "config.json", b"first")
    await store.write("m", "config.json", b"2nd")
    await store.write("m", "odd name+%ü.txt", b"")
    assert await store.read("m", "config.json") == b"2nd"
    assert await store.files("m") == {"config.json": 3, "odd name+%ü.txt": 0}
    await store.remove("m", "config.json")
    assert await store.files("m") == {"odd name+%ü.txt": 0}


@pytest.mark.parametrize("size", [0, 1, 5 * MIB, 10 * MIB, 11 * MIB + 7])
async def test_a_file_that_is_moved_in_comes_back_the_same(store, tmp_path, size):
    content, file = random.Random(size).randbytes(size), store.scratch("m") / "work" / "shard"
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    await store.move_in("m", "model.safetensors", file)
    assert not file.exists()
    assert await store.files("m") == {"model.safetensors": size}
    folder = await store.fetch("m", tmp_path / "fetched")
    assert (folder / "model.safetensors").read_bytes() == content
    for offset in {0, size // 3}:
        chunks = [chunk async for chunk in store.stream("m", "model.safetensors", offset)]
        assert b"".join(chunks) == content[offset:]
        assert all(len(chunk) <= CHUNK_BYTES for chunk in chunks)


async def test_m_v1_never_touches_m_v10(store):
    await store.write("m-v10", "ten", b"10")
    assert not await store.exists("m-v1")
    await store.write("m-v1", "one", b"1")
    assert await store.files("m-v1") == {"one": 1}
    await store.delete("m-v1")
    assert (await store.keys(), await store.exists("m-v1")) == ({"m-v10"}, False)
    assert await store.read("m-v10", "ten") == b"10"


async def test_deleting_an_artifact_removes_its_scratch(store):
    store.scratch("m").mkdir(parents=True)
    (store.scratch("m") / "half").write_bytes(b"x")
    await store.delete("m")
    assert not store.scratch("m").exists()


async def test_installations_see_each_other_but_share_nothing(store, settings):
    async with open_store(settings, "mine2") as other:
        await other.write("m", "a", b"theirs")
        await store.write("m", "a", b"ours")
        assert await store.installations() == {"mine", "mine2"}
        await store.delete("m")
        assert (await store.keys(), await other.read("m", "a")) == (set(), b"theirs")


async def test_checks_leave_nothing_behind(store):
    for access in ("write", "read", "delete"):
        await store.check(access)
    assert await store.keys() == set()


@pytest.mark.parametrize(
    ("name", "content"),
    [("model.safetensors", b"weighty"), ("config.json", None), (MANIFEST_NAME, b"")],
)
async def test_a_damaged_artifact_is_not_handed_over_until_it_is_whole_again(
    store, tmp_path, name, content
):
    await finish(store, "m", FILES)
    listed, whole = (await read_manifest(store, "m")).files, await store.read("m", name)
    await (store.remove("m", name) if content is None else store.write("m", name, content))
    assert await damaged_files(store, "m", listed) == [name] * (name in FILES)
    with pytest.raises(DamagedArtifactError, match=name):
        await fetch_whole(store, "m", tmp_path / "m")
    await store.write("m", name, whole)
    folder = await fetch_whole(store, "m", tmp_path / "m")
    assert {each: (folder / each).read_bytes() for each in FILES} == FILES


async def test_a_quick_check_reads_only_weights_that_are_newer_than_their_manifest(tmp_path):
    await finish(folder := FolderStore(tmp_path), "m", FILES)
    listed = (await read_manifest(folder, "m")).files
    flip_a_bit(tmp_path / "m" / "model.safetensors", unseen=True)
    assert await damaged_files(folder, "m", listed, quick=True) == ["model.safetensors"]
    while await folder.newer("m", MANIFEST_NAME) != [MANIFEST_NAME]:
        (tmp_path / "m" / MANIFEST_NAME).touch()
    assert await damaged_files(folder, "m", listed, quick=True) == []
    assert await damaged_files(folder, "m", listed) == ["model.safetensors"]
