"""The first container of a model's pod. It fetches the artifact, and checks every file's hash."""

import argparse
import asyncio
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from modelyard.errors import ModelyardError, TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.serving.kubernetes.diagnosis import DOWNLOAD_DAMAGED, DOWNLOAD_FAILED, STORE_AWAY
from modelyard.serving.kubernetes.node_cache import NodeCache
from modelyard.settings import Settings
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import DamagedArtifactError, fetch_whole
from modelyard.stores.opening import open_store
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

_ANSWER_SECONDS = 10  # so that a store which cannot be reached is named soon
_COPIES_AT_ONCE = 4


async def download(store: ArtifactStore, key: str, folder: Path, cache: NodeCache | None) -> None:
    """The pod gets a copy of its own, so the cache may drop an entry at any time."""

    async def copy(file: Path) -> None:
        await off_loop(partial(shutil.copyfile, file, folder / file.name))

    size = await _size_of(store, key)
    if cache is not None:
        try:
            async with cache.entry(store, key, size) as entry:
                await _fetch(store, key, entry)
                await for_each(await off_loop(lambda: [*entry.iterdir()]), copy, _COPIES_AT_ONCE)
                return
        except OSError as error:
            _say(f"The node's cache is left out: {error.strerror or error}.")
    await _fetch(store, key, folder)


async def _size_of(store: ArtifactStore, key: str) -> int:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            sizes = await store.files(key)
    except TimeoutError as error:
        raise TemporaryError(
            "store_unreachable",
            f"{store.uri(key)} does not answer the pod within {_ANSWER_SECONDS} s. The operator "
            "should check s3_endpoint, and the network policies of the models' namespace.",
        ) from error
    if not sizes:
        raise DamagedArtifactError(f"There is nothing at {store.uri(key)}.")
    return sum(sizes.values())


async def _fetch(store: ArtifactStore, key: str, folder: Path) -> None:
    def tidy() -> None:
        """What a killed attempt left, and a manifest that the store may have replaced since."""
        for file in (*folder.glob(".partial-*"), folder / MANIFEST_NAME):
            file.unlink(missing_ok=True)

    await off_loop(tidy)
    await fetch_whole(store, key, folder)


def _say(sentence: str) -> None:
    sys.stderr.write(" ".join(sentence.split()) + "\n")


async def _run(given: argparse.Namespace) -> None:
    cache = given.cache and NodeCache(given.cache, given.cache_bytes, given.installation)
    async with open_store(Settings.load(), given.installation) as store:
        await download(store, given.key, given.folder, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind in (("installation", str), ("key", str), ("folder", Path)):
        parser.add_argument(f"--{flag}", type=kind, required=True)
    parser.add_argument("--cache", type=Path, help="a folder that the node's pods share")
    parser.add_argument("--cache-bytes", type=int, default=0, help="the most that it may hold")
    try:
        asyncio.run(_run(parser.parse_args()))
    except ModelyardError as error:
        _say(error.message)
        if isinstance(error, DamagedArtifactError):
            sys.exit(DOWNLOAD_DAMAGED)
        sys.exit(STORE_AWAY if isinstance(error, TemporaryError) else DOWNLOAD_FAILED)
    except OSError as error:
        _say(f"The weights cannot be written: {error}. The operator should check the node's disk.")
        sys.exit(DOWNLOAD_FAILED)


if __name__ == "__main__":
    # A container's first process gets only the signals that it handles. Without this, a deleted
    # pod would hold its GPU until the download or its grace ended.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    main()
