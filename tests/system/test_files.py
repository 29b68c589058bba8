import os
import stat
from pathlib import Path

import pytest

from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.stores.folder import FolderStore
from modelyard.system.files import replacing, write_private
from tests.artifacts import finish


class Disk:
    """What a power cut would leave: contents and names, each only as it was last synced."""

    def __init__(self, root):
        self.root, self.synced, self.moments = root, {}, []

    def fsync(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        path = next(p for p in (self.root, *self.root.rglob("*")) if p.stat().st_ino == inode)
        names = path.is_dir() and {each.name: each.stat().st_ino for each in path.iterdir()}
        self.synced[inode] = path.read_bytes() if names is False else names
        self.moments.append(dict(self._left(Path(), self.root.stat().st_ino)))

    def _left(self, path, inode):
        if isinstance(found := self.synced.get(inode), dict):
            for name, child in found.items():
                yield from self._left(path / name, child)
        else:
            yield str(path), found


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", (disk := Disk(tmp_path)).fsync)
    return disk


def test_a_small_file_is_old_or_new_at_any_power_cut_and_new_once_written(disk, tmp_path):
    for text in ("old", "new"):
        write_private(tmp_path / "file", text)
    assert [left.get("file") for left in disk.moments] == [None, b"old", b"old", b"new"]
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    write_private(tmp_path / "file", "old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "file") as partial:
        partial.write_text(str(1 / 0))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


async def test_no_power_cut_leaves_a_manifest_without_its_files(disk, tmp_path):
    store = FolderStore(tmp_path / "artifacts" / "mine")
    (tmp_path / "shard").write_bytes(b"weights")
    await store.move_in("key", "shard", tmp_path / "shard")
    await finish(store, "key", {"config.json": b"{}"})
    finished = [left for left in disk.moments if f"artifacts/mine/key/{MANIFEST_NAME}" in left]
    assert finished == disk.moments[-1:]
    assert finished[0]["artifacts/mine/key/shard"] == b"weights"
    assert finished[0]["artifacts/mine/key/config.json"] == b"{}"
