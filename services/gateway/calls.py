"""What a handler is given: the request, who sent it, and the gateway's parts."""

import re
from dataclasses import dataclass, field, replace

import structlog
from aiohttp import web

from modelyard.errors import ModelyardError, TemporaryError
from modelyard.inference.chat import Reply
from modelyard.inference.models import ChatModels
from modelyard.schemas.keys import Key
from modelyard.schemas.record import Record
from modelyard.services.gateway.aliases import Viewer, as_strangers_see, is_alias
from modelyard.services.gateway.callers import Callers
from modelyard.services.gateway.catalog import Catalog
from modelyard.services.gateway.matchmaker import Matchmaker
from modelyard.services.gateway.quota import Quota
from modelyard.services.gateway.thumb_counts import ThumbCounts
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.battles import Battles
from modelyard.state.comparisons import Comparisons
from modelyard.state.feedback import Thumbs
from modelyard.state.keys import Keys
from modelyard.stores import ArtifactStore

log = structlog.get_logger()


@dataclass(frozen=True)
class Gateway:
    settings: Settings
    state: State
    store: ArtifactStore
    keys: Keys
    callers: Callers
    catalog: Catalog
    quota: Quota
    models: ChatModels
    matchmaker: Matchmaker
    battles: Battles
    comparisons: Comparisons
    thumbs: Thumbs
    thumb_counts: ThumbCounts


@dataclass(frozen=True)
class Call:
    gateway: Gateway
    request: web.Request
    caller: Key | None
    """None only on a route that is open to anyone."""
    owned: Record | None = None
    """The record of the path, on a route for its owner."""
    _aliases: dict[str, str] = field(default_factory=dict)
    """Those that the caller has used, by id."""

    @property
    def key(self) -> Key:
        assert self.caller is not None
        return self.caller

    @property
    def developer(self) -> str | None:
        """Whose submissions the caller lists. None, for an admin, is everyone's."""
        return None if self.key.role == "admin" else self.key.name

    @property
    def submission_id(self) -> str:
        return self.request.match_info["submission_id"]

    @property
    def record(self) -> Record:
        assert self.owned is not None
        return self.owned

    def owns(self, record: Record) -> bool:
        return Viewer.of(self.key).owns(record.developer_uid)

    def sees(self, record: Record) -> Record:
        """For its names. Only those are for a stranger to read."""
        return record if self.owns(record) else as_strangers_see(record)

    async def id_behind(self, name: str) -> str:
        """`name` is an id or an alias."""
        if not is_alias(name):
            return name
        submission_id = await self.gateway.catalog.id_of(name)
        self._aliases[submission_id] = name
        return submission_id

    async def named(self, name: str) -> Record:
        return await self.gateway.catalog.current(await self.id_behind(name))

    async def for_chat(self, name: str) -> Record:
        return await self.gateway.catalog.for_chat(await self.id_behind(name))

    def hears(self, record: Record, reply: Reply) -> Reply:
        """Why a reward model failed is for the owner, since the cause names it."""
        if self.owns(record) or reply.ranking_note is None:
            return reply
        return replace(reply, ranking_note=f"{reply.ranking_note.partition('. ')[0]}.")

    def discreet(self, error: ModelyardError) -> ModelyardError:
        """Without the store's folder or bucket, or an id that the caller knows by its alias."""
        message = error.message
        if error.code.startswith("store_"):
            log.warning("The store cannot be used.", path=self.request.path, reason=message)
            is_passing = isinstance(error, TemporaryError)
            cure = "Try again." if is_passing else "Ask the operator, whose log says why."
            message = f"The gateway cannot use its store ({error.code}). {cure}"
        for submission_id, alias in self._aliases.items():
            message = re.sub(submission_id.replace("_", "[_-]"), alias, message)  # or its service
        # A narrower class may take other arguments.
        kinds = (it for it in type(error).__mro__ if it.__module__ == ModelyardError.__module__)
        kind: type[ModelyardError] = next(kinds)
        return kind(error.code, message)
