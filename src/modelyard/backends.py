"""Opens the artifact store and the serving back end that the settings name."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.serving import Serving
from modelyard.serving.process import ProcessServing
from modelyard.settings import Settings
from modelyard.stores import ArtifactStore
from modelyard.stores.folder import FolderStore


@asynccontextmanager
async def open_store(settings: Settings, installation: str) -> AsyncIterator[ArtifactStore]:
    yield FolderStore(settings.home / "artifacts" / installation)


@asynccontextmanager
async def open_serving(settings: Settings, installation: str) -> AsyncIterator[Serving]:
    async with open_store(settings, installation) as store:
        yield ProcessServing(settings, installation, store)
