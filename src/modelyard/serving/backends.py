"""The table of serving back ends. A new one is a row here, and a module that is a `Backend`."""

import importlib
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol, cast

from modelyard.serving import Serving
from modelyard.settings import Settings
from modelyard.stores import Access
from modelyard.system.findings import Finding
from modelyard.system.threads import off_loop

BACKENDS = {
    "process": "modelyard.serving.process",
    "deployment": "modelyard.serving.kubernetes.backend",
    "kserve": "modelyard.serving.kubernetes.backend",
}


class Backend(Protocol):
    def open_serving(
        self, settings: Settings, installation: str
    ) -> AbstractAsyncContextManager[Serving]: ...

    async def check_rights(self, uses: Collection[Access], settings: Settings) -> list[Finding]:
        """Whether this process may list (read), start (write) and delete services."""

    def check_devices(self, settings: Settings) -> Finding:
        """Which engine and device will serve, or why none can. Blocks."""


async def backend_of(settings: Settings) -> Backend:
    """Imported only now: Kubernetes' client is slow to import, and a laptop does not need it."""
    module = await off_loop(lambda: importlib.import_module(BACKENDS[settings.serving]))
    return cast("Backend", module)


@asynccontextmanager
async def open_serving(settings: Settings, installation: str) -> AsyncIterator[Serving]:
    async with (await backend_of(settings)).open_serving(settings, installation) as serving:
        yield serving


async def check_devices(settings: Settings) -> Finding:
    backend = await backend_of(settings)
    return await off_loop(lambda: backend.check_devices(settings))
