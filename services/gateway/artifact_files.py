"""Reads a submission's artifacts, for the gateway's routes and for a client on the bus."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.events import Artifact, ModelDamaged
from modelyard.schemas.record import Record
from modelyard.state.records import Records
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import Hasher, check_store, describe_damage
from modelyard.stores.manifests import read_manifest


@dataclass(frozen=True)
class StoredArtifacts:
    """Damage that it sees is reported, so that a served artifact is made again."""

    _store: ArtifactStore
    _records: Records

    async def manifest(self, record: Record, artifact: Artifact) -> Manifest:
        manifest = await read_manifest(self._store, artifact.key)
        sizes = await self._store.files(artifact.key)
        if manifest and all(sizes.get(n) == file.bytes for n, file in manifest.files.items()):
            return manifest
        await check_store(self._store, artifact, record.submission_id)
        await self._report(record, f"The artifact {artifact.key} has missing or short files.")
        raise PermanentError(
            "artifact_gone",
            f"Files of {record.submission_id} are missing from the store, or cut short. "
            + cure_for_damage(record),
        )

    async def read(
        self, record: Record, artifact: Artifact, name: str, offset: int = 0
    ) -> AsyncGenerator[bytes]:
        stored, hasher, count = (await self.manifest(record, artifact)).files[name], Hasher(), 0
        async with aclosing(self._store.stream(artifact.key, name, offset)) as chunks:
            async for chunk in chunks:
                hasher.update(chunk)
                # Before the last bytes, with which the reader may hang up.
                if (count := count + len(chunk)) == stored.bytes and hasher.hash != stored.hash:
                    await self._report(record, describe_damage(artifact.key, [name]))
                yield chunk

    async def _report(self, record: Record, reason: str) -> None:
        damaged = ModelDamaged(generation=record.generation, reason=reason)
        await self._records.commit(record.submission_id, damaged)


def cure_for_damage(record: Record) -> str:
    if record.wants_service:
        return "Export again once its remake stage is done, or else deactivate and redeploy it."
    return "Redeploy it, which makes its artifact again from its source."
