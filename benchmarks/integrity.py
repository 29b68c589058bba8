"""What syncing and checking an artifact cost: `python -m benchmarks.integrity [FOLDER]`.

The peer is the same write with no sync. Give a folder on the disk that is to be measured.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from modelyard.schemas.artifact import MANIFEST_NAME, StoredFile
from modelyard.stores.folder import FolderStore
from modelyard.stores.integrity import damaged_files, hash_bytes
from modelyard.system.files import write_private

SHARDS, SHARD_BYTES, RUNS = 4, 250_000_000, 3


async def main(root: Path) -> None:
    store, data = FolderStore(root), os.urandom(SHARD_BYTES)
    shard = StoredFile(bytes=len(data), hash=hash_bytes(data))
    files = {f"{number}.safetensors": shard for number in range(SHARDS)}

    async def unsynced() -> None:
        for name in files:
            await asyncio.to_thread((root / name).write_bytes, data)
            await asyncio.to_thread((root / name).unlink)

    async def synced() -> None:
        for name in files:
            await store.write("artifact", name, data)

    async def report(what: str, work: Callable[[], Awaitable[object]]) -> None:
        seconds = []
        for _ in range(RUNS):
            began = time.perf_counter()
            await work()
            seconds.append(time.perf_counter() - began)
        print(f"{what:<45}{1000 * statistics.median(seconds):10,.1f} ms")

    await report("write 1 GB, no sync", unsynced)
    await report("store 1 GB, synced", synced)
    await asyncio.sleep(0.1)  # past the tick of the file system's clock
    await store.write("artifact", MANIFEST_NAME, b"{}")
    await report(
        "check 1 GB at a load, in the page cache", lambda: damaged_files(store, "artifact", files)
    )
    await report(
        "check it at a resubmission", lambda: damaged_files(store, "artifact", files, quick=True)
    )
    await report(
        "write a small file, no sync", lambda: asyncio.to_thread((root / "a").write_text, "{}")
    )
    await report(
        "write a small file, synced", lambda: asyncio.to_thread(write_private, root / "b", "{}")
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        asyncio.run(main(Path(folder)))
