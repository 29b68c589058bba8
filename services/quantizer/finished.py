"""Finds an artifact that is already built."""

from collections.abc import Awaitable, Callable

from modelyard.schemas.artifact import Manifest
from modelyard.schemas.rope import scaled_context, text_part
from modelyard.services.quantizer.parallelism import tensor_parallel_sizes
from modelyard.services.quantizer.sources import parse_json
from modelyard.services.quantizer.towers import has_tower
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import damaged_files, describe_damage
from modelyard.stores.manifests import read_manifest
from modelyard.system.threads import off_loop


async def finished_artifact(
    store: ArtifactStore,
    key: str,
    *,
    quick: bool = False,
    on_damage: Callable[[str], Awaitable[None]] | None = None,
) -> Manifest | None:
    """Its manifest, with the facts that release 0.1.0 left out. None unless every file is whole."""
    manifest = await read_manifest(store, key)
    if manifest is None:
        return None
    if damaged := await damaged_files(store, key, manifest.files, quick=quick):
        if on_damage:
            await on_damage(describe_damage(key, damaged))
        return None
    config = parse_json("config.json", await store.read(key, "config.json") or b"")
    model, facts = manifest.model, dict[str, object](has_tower=has_tower(config))
    if model.tensor_parallel_sizes is None:
        facts["tensor_parallel_sizes"] = await off_loop(lambda: tensor_parallel_sizes(config))
    positions = text_part(config).get("max_position_embeddings")
    if positions and positions == model.context_length:
        facts["context_length"] = scaled_context(config, positions)
    return manifest.model_copy(update={"model": model.model_copy(update=facts)})
