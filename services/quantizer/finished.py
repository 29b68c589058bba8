"""Finds an artifact that is already built."""

from modelyard.schemas.artifact import Manifest
from modelyard.services.quantizer.parallelism import tensor_parallel_sizes
from modelyard.services.quantizer.sources import parse_json
from modelyard.stores import ArtifactStore
from modelyard.stores.manifests import read_manifest
from modelyard.system.threads import off_loop


async def finished_artifact(store: ArtifactStore, key: str) -> Manifest | None:
    """Its manifest, with the facts that release 0.1.0 left out. None unless every file is whole."""
    manifest = await read_manifest(store, key)
    if manifest is None:
        return None
    sizes = await store.files(key)
    if any(sizes.get(name) != file.bytes for name, file in manifest.files.items()):
        return None
    if manifest.model.tensor_parallel_sizes is not None:
        return manifest
    config = parse_json("config.json", await store.read(key, "config.json") or b"")
    splits = await off_loop(lambda: tensor_parallel_sizes(config))
    model = manifest.model.model_copy(update={"tensor_parallel_sizes": splits})
    return manifest.model_copy(update={"model": model})
