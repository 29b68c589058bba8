"""A pod's downloader and the node's cache, on a real S3 server."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys

import pytest

from modelyard import Settings
from modelyard.errors import PermanentError
from modelyard.serving.kubernetes import downloader
from modelyard.serving.kubernetes.diagnosis import Crash
from modelyard.serving.kubernetes.node_cache import NodeCache
from modelyard.stores.opening import open_store
from modelyard.stores.s3.transfers import Transfers
from modelyard.system.processes import free_port
from tests.artifacts import finish, flip_a_bit

SIZE = 100_000
FILES = {"config.json": b"{}", "model.safetensors": os.urandom(SIZE)}


@pytest.fixture
def settings(s3, tmp_path):
    return Settings(home=tmp_path / "home", **s3.settings())


@pytest.fixture
async def store(settings):
    async with open_store(settings, "i1") as store:
        await store.check("write")  # which makes the bucket
        for key in ("a-0", "b-0", "c-0"):
            await finish(store, key, FILES)
        yield store


class Node:
    """Its cache holds two of the artifacts."""

    def __init__(self, store, folder):
        self.store, self.folder, self.numbers = store, folder, itertools.count()
        self.cache = NodeCache(folder, int(2.5 * SIZE), "i1")
        self.downloads = 0

    async def start_pod(self, key):
        (volume := self.folder / f"pod-{next(self.numbers)}").mkdir()
        await downloader.download(self.store, key, volume, self.cache)
        assert {name: (volume / name).read_bytes() for name in FILES} == FILES
        return volume

    def cached(self):
        return {file.parent.name.split(".")[1]: file for file in self.folder.glob("*/*/*tensors")}


@pytest.fixture
def node(store, tmp_path, monkeypatch):
    node, download = Node(store, tmp_path), Transfers.download

    async def counted(self, path, size, file):
        node.downloads += size == SIZE and not file.exists()
        await download(self, path, size, file)

    monkeypatch.setattr(Transfers, "download", counted)
    return node


async def test_pods_that_start_together_download_once_and_a_rotten_copy_is_replaced(node):
    await asyncio.gather(*(node.start_pod("a-0") for _ in range(4)))
    assert node.downloads == 1
    flip_a_bit(node.cached()["a-0"], unseen=True)
    await node.start_pod("a-0")
    assert node.downloads == 2


async def test_the_cache_drops_what_was_used_longest_ago_and_what_is_deleted(node, store):
    volumes = [await node.start_pod(key) for key in ("a-0", "b-0", "a-0", "c-0")]
    assert node.cached().keys() == {"a-0", "c-0"}
    assert (volumes[1] / "model.safetensors").stat().st_size == SIZE
    await store.delete("a-0")
    await node.start_pod("c-0")
    assert node.cached().keys() == {"c-0"}


async def test_a_cache_with_no_room_is_left_out_and_keeps_what_is_in_use(node, store, capsys):
    async with node.cache.entry(store, "a-0", 2 * SIZE) as in_use:
        await node.start_pod("b-0")
        assert (in_use.exists(), node.cached()) == (True, {})
    assert "cache is left out: other pods are using all" in capsys.readouterr().err
    node.cache = NodeCache(node.folder, SIZE // 2, "i1")
    await node.start_pod("b-0")
    assert "larger than node_cache_bytes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "variables", "code", "words"),
    [
        ("b-0", {}, "damaged_artifact", "model.safetensors cannot be read back"),
        ("z-0", {}, "damaged_artifact", "There is nothing at s3://"),
        ("a-0", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "download_failed", "refuses the credentials"),
        ("a-0", {"MODELYARD_S3_ENDPOINT": "closed"}, "download_failed", "s3_endpoint"),
    ],
)
async def test_a_failed_download_ends_with_words_that_the_deployer_puts_on_the_record(
    store, settings, tmp_path, monkeypatch, capsys, key, variables, code, words
):
    await store.write("b-0", "model.safetensors", bytes(SIZE))
    for name, value in (settings.as_environment() | variables).items():
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}" if value == "closed" else value)
    if "closed" in variables.values():
        monkeypatch.setattr(downloader, "_ANSWER_SECONDS", 0.1)
    flags = ["--installation", "i1", "--key", key, "--folder", str(tmp_path / "pod")]
    monkeypatch.setattr(sys, "argv", ["downloader", *flags])
    with pytest.raises(SystemExit) as ended:
        await asyncio.to_thread(downloader.main)
    crash = Crash("pod", "downloader", 1, False, {"exitCode": ended.value.code})
    error = crash.error(capsys.readouterr().err)
    assert (error.code, words in error.message) == (code, True), error.message
    assert isinstance(error, PermanentError) == ("wrong" in variables.values())


def test_the_downloader_itself_handles_being_told_to_stop(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(100)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = Settings(home=tmp_path, s3_bucket="models", s3_endpoint=url)
        keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "any")
        flags = ["--installation", "i1", "--key", "a-0", "--folder", tmp_path]
        command = [sys.executable, "-m", downloader.__name__, *flags]
        variables = os.environ | settings.as_environment() | keys
        with subprocess.Popen(command, env=variables) as process, silent.accept()[0]:
            process.terminate()
            assert process.wait() == 128 + signal.SIGTERM
