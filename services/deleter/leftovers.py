"""Removes what other installations have left, once the operator has adopted it."""

import asyncio
from dataclasses import dataclass

import structlog

from modelyard.backends import open_serving, open_store
from modelyard.bus.adoptions import Adoptions
from modelyard.settings import Settings

log = structlog.get_logger()


@dataclass(frozen=True)
class Leftovers:
    """No record here knows of another installation's things, so all of them are orphans."""

    adoptions: Adoptions
    settings: Settings

    async def remove_adopted(self) -> None:
        for installation in await self.adoptions.pending():
            async with (
                open_serving(self.settings, installation) as serving,
                open_store(self.settings, installation) as store,
            ):
                # Side by side, so that one stuck deletion keeps no other GPU running.
                deletions = [serving.delete(found.id) for found in await serving.services()]
                for outcome in await asyncio.gather(*deletions, return_exceptions=True):
                    if outcome is not None:
                        raise outcome
                for key in await store.keys():
                    await store.delete(key)
                if not await serving.services() and not await store.keys():
                    await self.adoptions.note_cleared(installation)
                    log.info("Removed an adopted installation's leftovers.", of=installation)
