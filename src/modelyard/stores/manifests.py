"""Reads and writes the manifest that marks an artifact as finished."""

import pydantic

from modelyard.schemas.artifact import MANIFEST_NAME, Manifest
from modelyard.stores import ArtifactStore


async def read_manifest(store: ArtifactStore, key: str) -> Manifest | None:
    """The artifact's manifest, or None if it is unfinished and has to be built."""
    data = await store.read(key, MANIFEST_NAME)
    if data is None:
        return None
    try:
        return Manifest.model_validate_json(data)
    except pydantic.ValidationError:
        return None  # damaged, as by a power cut; building again replaces it


async def write_manifest(store: ArtifactStore, key: str, manifest: Manifest) -> None:
    await store.write(key, MANIFEST_NAME, manifest.model_dump_json(indent=2).encode())
