"""Opens the artifact store that the settings name."""

import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.errors import PermanentError
from modelyard.settings import Settings
from modelyard.stores import ArtifactStore
from modelyard.stores.folder import FolderStore
from modelyard.system.threads import off_loop


@asynccontextmanager
async def open_store(settings: Settings, installation: str) -> AsyncIterator[ArtifactStore]:
    if settings.s3_bucket is None:
        if settings.on_cluster:
            raise PermanentError("bad_settings", "Pods load models from S3. Set s3_bucket.")
        yield FolderStore(settings.home / "artifacts" / installation)
        return
    s3 = await off_loop(lambda: importlib.import_module("modelyard.stores.s3"))  # which is slow
    async with s3.open_s3_store(
        settings.s3_bucket,
        f"{settings.s3_prefix}/{installation}".lstrip("/"),
        scratch=settings.home / "scratch",
        endpoint=settings.s3_endpoint,
        region=settings.s3_region,
        part_bytes=settings.s3_part_bytes,
        transfers=settings.s3_transfers,
    ) as store:
        yield store
