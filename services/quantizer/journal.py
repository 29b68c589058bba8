"""Lists the shards that a job has stored, so that the next can go on from them."""

import pydantic

from modelyard.schemas.artifact import StoredFile
from modelyard.services.quantizer.plan import Plan
from modelyard.services.quantizer.shards import Shard
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import damaged_files

JOURNAL_NAME = "modelyard-journal.json"


class StoredShards(pydantic.BaseModel):
    """The shards already stored. The digest covers the format version."""

    digest: str
    device: str = "cpu"
    files: dict[str, StoredFile] = {}
    errors: dict[str, float] = {}
    layers: int | None = None
    """How many decoder layers are calibrated. None until the text for that is stored."""
    text_notes: list[str] = []
    plain: list[str] = []
    unsmoothed: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What calibration could not do."""
        causes = {
            "Rounded {} matrices plainly, such as {}: too few calibration tokens reached their "
            "experts.": self.plain,
            "Did not smooth the inputs of {} matrices, such as {}: no weight before them can take "
            "the factors exactly.": self.unsmoothed,
        }
        found = [note.format(len(names), names[0]) for note, names in causes.items() if names]
        return self.text_notes + found

    async def write(self, store: ArtifactStore, key: str) -> None:
        await store.write(key, JOURNAL_NAME, self.model_dump_json().encode())


async def resume(
    plan: Plan, store: ArtifactStore, key: str, shards: list[Shard], device: str
) -> StoredShards:
    fresh = StoredShards(digest=plan.digest, device=device)
    try:
        journal = StoredShards.model_validate_json(await store.read(key, JOURNAL_NAME) or b"")
    except pydantic.ValidationError:
        return fresh
    # Devices round alike, but may sum products in different orders.
    if journal.digest != plan.digest or (plan.merges and journal.device != device):
        return fresh
    names = {shard.name for shard in shards} - {*await damaged_files(store, key, journal.files)}
    journal.files = {name: file for name, file in journal.files.items() if name in names}
    return journal
