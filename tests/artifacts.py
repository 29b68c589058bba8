"""Finished artifacts that no quantizer has made, and damage to those that one has."""

import os

from modelyard.schemas.artifact import Fidelity, Manifest, StoredFile
from modelyard.stores.folder import FolderStore
from modelyard.stores.integrity import hash_bytes
from modelyard.stores.manifests import read_manifest, write_manifest
from modelyard.stores.opening import open_store
from tests.records import ARTIFACT, FACTS


async def finish(store, key, files):
    """Store the files, which are bytes by name, and then their manifest."""
    listed = {name: StoredFile(bytes=len(it), hash=hash_bytes(it)) for name, it in files.items()}
    manifest = Manifest(digest=key, scheme="none", model=FACTS, files=listed, fidelity=Fidelity())
    if await read_manifest(store, key) != manifest:
        for name, data in files.items():
            await store.write(key, name, data)
        await write_manifest(store, key, manifest)


async def finish_in(yard, key=ARTIFACT.key, files=None):
    async with open_store(yard.settings, yard.state.installation) as store:
        await finish(store, key, files or {})


async def rewrite(file, data):
    """Change a file of a local artifact and its manifest too, so that it is wrong but whole."""
    store, key = FolderStore(file.parents[1]), file.parent.name
    manifest = await read_manifest(store, key)
    manifest.files[file.name] = StoredFile(bytes=len(data), hash=hash_bytes(data))
    await store.write(key, file.name, data)
    await write_manifest(store, key, manifest)


def flip_a_bit(file, *, unseen=False):
    """`unseen` puts the file's time back, as a disk that rots does not move it."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-1, os.SEEK_END)
        (last,) = opened.read(1)
        opened.seek(-1, os.SEEK_END)
        opened.write(bytes([last ^ 1]))
    if unseen:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
