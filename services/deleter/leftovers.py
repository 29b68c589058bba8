"""Removes what other installations have left, once the operator has adopted it."""

from dataclasses import dataclass

import structlog

from modelyard.services.deleter.removal import each_for_itself
from modelyard.serving.backends import open_serving
from modelyard.settings import Settings
from modelyard.state.adoptions import Adoptions
from modelyard.stores.opening import open_store

log = structlog.get_logger()


@dataclass(frozen=True)
class AdoptedLeftovers:
    """No record here knows of another installation's things, so all of them are orphans."""

    adoptions: Adoptions
    settings: Settings

    async def remove_adopted(self) -> None:
        for installation in await self.adoptions.pending():
            async with (
                open_serving(self.settings, installation) as serving,
                open_store(self.settings, installation) as store,
            ):
                await each_for_itself(serving.delete(each.id) for each in await serving.services())
                await each_for_itself(map(store.delete, await store.keys()))
                if not await serving.services() and not await store.keys():
                    await self.adoptions.note_cleared(installation)
                    log.info("Removed an adopted installation's leftovers.", of=installation)
