"""What a handler is given: the request, who sent it, and the gateway's parts."""

from dataclasses import dataclass

from aiohttp import web

from modelyard.inference.models import ChatModels
from modelyard.schemas.keys import Key
from modelyard.schemas.record import Record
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
        key = self.key
        return key.role == "admin" or (key.role == "developer" and record.developer_uid == key.name)
