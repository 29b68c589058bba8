"""Reads and writes the manifest that marks an artifact as finished."""

import hashlib
import json

import pydantic

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import MANIFEST_NAME, Manifest
from modelyard.schemas.unknown import rewritten
from modelyard.stores import ArtifactStore


class OtherBytesError(PermanentError):
    def __init__(self, key: str) -> None:
        super().__init__(
            "not_the_same",
            f"The damaged artifact {key} cannot be made again to the byte, as can happen on "
            "another device. Redeploy, which makes a fresh one.",
        )


async def read_manifest(store: ArtifactStore, key: str) -> Manifest | None:
    """The artifact's manifest, or None if it is unfinished and has to be built."""
    return _parsed(await store.read(key, MANIFEST_NAME) or b"")


def contents_of(manifest: Manifest) -> str | None:
    """A hash of its files. None for plain rounding, which gives the same bytes on every device."""
    if not (manifest.calibration or "merge" in manifest.devices):
        return None
    hashes = sorted((name, file.hash) for name, file in manifest.files.items())
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:32]


async def write_manifest(
    store: ArtifactStore, key: str, manifest: Manifest, had: str | None = None
) -> None:
    """`had` is the contents of what was finished under this key, should its manifest be lost."""
    stored = await store.read(key, MANIFEST_NAME) or b""
    earlier, contents = _parsed(stored), contents_of(manifest)
    is_same = earlier.files == manifest.files if earlier else had in (None, contents)
    if contents and not is_same:
        raise OtherBytesError(key)
    body = rewritten(stored, earlier, manifest, edited=("model", "fidelity"))
    await store.write(key, MANIFEST_NAME, json.dumps(json.loads(body), indent=2).encode())


def _parsed(data: bytes) -> Manifest | None:
    try:
        return Manifest.model_validate_json(data)
    except pydantic.ValidationError:
        return None  # absent, or damaged as by a power cut; building again replaces it
