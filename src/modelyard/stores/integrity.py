"""Checks an artifact's files against the hashes in its manifest."""

import contextlib
import threading
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import xxhash

from modelyard.errors import PermanentError, TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME, StoredFile
from modelyard.schemas.events import Artifact
from modelyard.stores import ArtifactStore
from modelyard.stores.folder import FolderStore
from modelyard.stores.manifests import read_manifest
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

_BUFFER_BYTES = 256 << 10  # stays in the CPU's cache between the read and the hash
_AT_ONCE = 8
_MOST_NAMED = 3


class DamagedArtifactError(TemporaryError):
    """Whoever was to load the artifact raises this, and the deployer has it made again."""

    def __init__(self, message: str) -> None:
        super().__init__("damaged_artifact", message)


class Hasher:
    def __init__(self) -> None:
        self._state = xxhash.xxh3_128()
        self.update = self._state.update

    @property
    def hash(self) -> str:
        """As a manifest has it."""
        return f"xxh3_128:{self._state.hexdigest()}"


def describe_damage(key: str, names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    listed = ", ".join(sorted(names)[:_MOST_NAMED])
    return f"The artifact {key} is damaged: {listed}{more} cannot be read back as stored."


async def check_store(store: ArtifactStore, artifact: Artifact, submission_id: str) -> None:
    """Before missing files are called damage: they may be in a store that this process lacks."""
    if store.uri(artifact.key) != artifact.uri and not await store.files(artifact.key):
        raise PermanentError(
            "other_store",
            f"The artifact of {submission_id} is in another store than the settings "
            "name. Give the installation's home or s3_bucket, or log in to its gateway.",
        )


async def fetch_whole(store: ArtifactStore, key: str, into: Path) -> Path:
    """As `store.fetch`, with every hash checked. A damaged local copy is fetched once more."""
    folder = await store.fetch(key, into)
    damaged = await damage_in(folder)
    if damaged and folder == into:
        for name in {*damaged, MANIFEST_NAME}:
            await FolderStore(into.parent).remove(into.name, name)
        damaged = await damage_in(await store.fetch(key, into))
    if damaged:
        raise DamagedArtifactError(describe_damage(key, damaged))
    return folder


async def damage_in(folder: Path) -> list[str]:
    """The damaged files of an artifact in a local folder."""
    store = FolderStore(folder.parent)
    manifest = await read_manifest(store, folder.name)
    return await damaged_files(store, folder.name, manifest.files) if manifest else [MANIFEST_NAME]


async def damaged_files(
    store: ArtifactStore, key: str, files: Mapping[str, StoredFile], *, quick: bool = False
) -> list[str]:
    """Those that are missing, or have another size or hash.

    `quick` hashes only the configs, and a folder's files that are newer than its manifest.
    """
    sizes = await store.files(key)
    damaged = {name for name, file in files.items() if sizes.get(name) != file.bytes}
    suspects = files.keys() - damaged
    if quick:
        changed = set(
            await store.newer(key, MANIFEST_NAME) if isinstance(store, FolderStore) else ()
        )
        suspects = {name for name in suspects if name in changed or name.endswith("config.json")}

    async def check(name: str) -> None:
        if await _stored_hash(store, key, name) != files[name].hash:
            damaged.add(name)

    await for_each(suspects, check, _AT_ONCE)
    return sorted(damaged)


def hash_bytes(data: bytes) -> str:
    (hasher := Hasher()).update(data)
    return hasher.hash


async def _stored_hash(store: ArtifactStore, key: str, name: str) -> str | None:
    hasher, stop = Hasher(), threading.Event()
    if isinstance(store, FolderStore):
        return await off_loop(partial(_local_hash, store.root / key / name, stop), stop)
    async with contextlib.aclosing(store.stream(key, name, 0)) as chunks:
        async for chunk in chunks:
            hasher.update(chunk)
    return hasher.hash


def _local_hash(file: Path, stop: threading.Event) -> str | None:
    try:
        return hash_file(file, stop)
    except OSError:  # as from a bad sector
        return None


def hash_file(path: Path, stop: threading.Event, span: range | None = None) -> str:
    """The hash of a file, or of a stretch of it. It means nothing once `stop` is set."""
    span = span or range(path.stat().st_size)
    hasher, buffer = Hasher(), memoryview(bytearray(_BUFFER_BYTES))
    with path.open("rb", buffering=0) as file:
        file.seek(span.start)
        left = len(span)
        while not stop.is_set() and (count := file.readinto(buffer[:left])):
            hasher.update(buffer[:count])
            left -= count
    return hasher.hash
