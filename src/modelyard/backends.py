"""Opens the artifact store and the serving back end that the settings name."""

import importlib
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from modelyard.errors import PermanentError
from modelyard.serving import Serving
from modelyard.serving.process import ProcessServing
from modelyard.settings import Settings
from modelyard.stores import ArtifactStore
from modelyard.stores.folder import FolderStore
from modelyard.threads import off_loop

if TYPE_CHECKING:
    from modelyard.serving.kserve.api import Kubernetes


@asynccontextmanager
async def open_store(settings: Settings, installation: str) -> AsyncIterator[ArtifactStore]:
    if settings.s3_bucket is None:
        if settings.serving == "kserve":
            raise PermanentError("bad_settings", "KServe loads models from S3. Set s3_bucket.")
        yield FolderStore(settings.home / "artifacts" / installation)
        return
    await _import("modelyard.stores.s3")
    from modelyard.stores.s3 import open_s3_store

    async with open_s3_store(
        settings.s3_bucket,
        f"{settings.s3_prefix}/{installation}".lstrip("/"),
        scratch=settings.home / "scratch",
        endpoint=settings.s3_endpoint,
        region=settings.s3_region,
        part_bytes=settings.s3_part_bytes,
        transfers=settings.s3_transfers,
    ) as store:
        yield store


@asynccontextmanager
async def open_serving(settings: Settings, installation: str) -> AsyncIterator[Serving]:
    if settings.serving == "process":
        async with open_store(settings, installation) as store:
            yield ProcessServing(settings, installation, store)
        return
    async with open_kubernetes(settings) as api:
        from modelyard.serving.kserve.serving import KServeServing

        yield KServeServing(api, settings, installation)


@asynccontextmanager
async def open_kubernetes(settings: Settings) -> AsyncIterator["Kubernetes"]:
    await _import("modelyard.serving.kserve.serving")
    from modelyard.serving.kserve.api import Kubernetes

    async with aclosing(Kubernetes(settings)) as api:
        yield api


async def _import(module: str) -> None:
    """The clients of S3 and Kubernetes are slow to import, and a laptop needs neither."""
    await off_loop(lambda: importlib.import_module(module))
