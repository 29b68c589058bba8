"""Reads and writes the manifest that marks an artifact as finished."""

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
            f"The damaged artifact {key} came out with other bytes than it had, as can happen on "
            "another device. Tear down every submission that uses it, and then redeploy.",
        )


async def read_manifest(store: ArtifactStore, key: str) -> Manifest | None:
    """The artifact's manifest, or None if it is unfinished and has to be built."""
    return _parsed(await store.read(key, MANIFEST_NAME) or b"")


async def write_manifest(store: ArtifactStore, key: str, manifest: Manifest) -> None:
    stored = await store.read(key, MANIFEST_NAME) or b""
    # Only plain rounding gives the same bytes on every device.
    may_differ = manifest.calibration or "merge" in manifest.devices
    if (earlier := _parsed(stored)) and may_differ and earlier.files != manifest.files:
        raise OtherBytesError(key)
    body = rewritten(stored, earlier, manifest, edited=("model", "fidelity"))
    await store.write(key, MANIFEST_NAME, json.dumps(json.loads(body), indent=2).encode())


def _parsed(data: bytes) -> Manifest | None:
    try:
        return Manifest.model_validate_json(data)
    except pydantic.ValidationError:
        return None  # absent, or damaged as by a power cut; building again replaces it
