"""Asks the Hub, once, which repos of an earlier release's submissions are public.

Those releases did not note it, and strangers see no name that is not known to be public.
"""

import asyncio
import importlib
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Self

from modelyard.bus.layout import open_table
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.source import is_folder
from modelyard.schemas.upload import is_upload
from modelyard.state import Installation, State
from modelyard.system.threads import off_loop

RETRY_SECONDS = 600
PAUSE_SECONDS = 1.0  # which leaves submissions room in the Hub's rate limit

_KEY = "current"


class _Installation(Installation, frozen=True):
    knows_public_repos: bool = False


@dataclass(frozen=True)
class Publicity:
    _state: State
    _installation: Table[_Installation]

    @classmethod
    async def open(cls, state: State) -> Self:
        return cls(state, await open_table(state.link, "installation", _Installation))

    async def learn(self) -> None:
        known = await self._installation.get(_KEY)
        if known is None or known.knows_public_repos:
            return
        hub = await off_loop(partial(importlib.import_module, "huggingface_hub.constants"))
        if hub.HF_HUB_OFFLINE:
            return
        busy = "Another quantizer is asking the Hub which repos are public."
        await self._state.leases.holding("publicity", self._ask, busy=busy)
        done = {"knows_public_repos": True}
        await self._installation.change(_KEY, lambda now: (now or known).model_copy(update=done))

    async def _ask(self) -> None:
        records, unknown = self._state.records, defaultdict[str, list[str]](list)
        async for record in records.scan():
            repo = record.model_repo
            was_on_the_hub = record.model_revision and not (is_folder(repo) or is_upload(repo))
            if was_on_the_hub and not record.is_public:
                unknown[repo].append(record.submission_id)
        for repo, submission_ids in unknown.items():
            for submission_id in submission_ids if await _is_public(repo) else ():
                await records.amend(submission_id, partial(with_fields, is_public=True))
            await asyncio.sleep(PAUSE_SECONDS)


async def _is_public(repo: str) -> bool:
    await off_loop(partial(importlib.import_module, f"{__package__}.hub"))
    from modelyard.services.quantizer.hub import open_repo

    try:
        return (await open_repo(repo, None, token="", url=None)).is_public
    except PermanentError as error:
        return error.code == "gated_model"  # whose name anyone may see
