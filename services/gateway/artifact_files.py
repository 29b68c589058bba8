"""Reads a submission's artifacts, for the gateway's routes and for a client on the bus."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.events import Artifact
from modelyard.schemas.record import Record
from modelyard.stores import ArtifactStore
from modelyard.stores.manifests import read_manifest


@dataclass(frozen=True)
class StoredArtifacts:
    _store: ArtifactStore

    async def manifest(self, record: Record, artifact: Artifact) -> Manifest:
        manifest = await read_manifest(self._store, artifact.key)
        sizes = await self._store.files(artifact.key)
        if manifest and all(sizes.get(n) == file.bytes for n, file in manifest.files.items()):
            return manifest
        if not sizes and self._store.uri(artifact.key) != artifact.uri:
            raise PermanentError(
                "other_store",
                f"The artifact of {record.submission_id} is in another store than the settings "
                "name. Give the installation's home or s3_bucket, or log in to its gateway.",
            )
        raise PermanentError(
            "artifact_gone",
            f"Files of {record.submission_id} are missing from the store, or cut short. "
            "Deactivate and redeploy it, which makes them again from its source.",
        )

    def read(self, record: Record, artifact: Artifact, name: str) -> AsyncGenerator[bytes]:
        return self._store.stream(artifact.key, name, 0)
