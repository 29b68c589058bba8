"""What a client needs of an installation, which it reaches over NATS or over HTTP."""

import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from typing import TYPE_CHECKING, Any, Protocol

from modelyard.client.account import Account
from modelyard.client.login import find_gateway
from modelyard.client.over_nats import open_over_nats
from modelyard.schemas import events
from modelyard.schemas.arena import VoteFormat
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.calibration import CalibrationData
from modelyard.schemas.comparison import Choice, Comparison, ComparisonRequest, NextBallot, Report
from modelyard.schemas.keys import Key, Role
from modelyard.schemas.prompting import Conversation
from modelyard.schemas.record import Record
from modelyard.schemas.sweep import Sweep
from modelyard.settings import Settings
from modelyard.state.journal import LogLine, Progress

if TYPE_CHECKING:
    from modelyard.arena.leaderboard import Row
    from modelyard.inference.chat import Reply


class KeyRing(Protocol):
    async def create(
        self, name: str, role: Role, *, live_models: int | None = None
    ) -> tuple[Key, str]: ...

    async def revoke(self, which: str) -> list[Key]: ...

    async def sign_in_link(self, gateway_url: str) -> str: ...

    async def list(self) -> list[Key]: ...


class ComparisonDesk(Protocol):
    async def start(self, request: ComparisonRequest, judge_key: str | None) -> Comparison: ...

    async def get(self, comparison_id: str) -> Comparison: ...

    async def newest(
        self, *, submission_id: str | None = None, limit: int = 20
    ) -> list[Comparison]: ...

    async def report(self, comparison_id: str) -> Report: ...

    async def cancel(self, comparison_id: str) -> Comparison: ...

    async def ballot(self, comparison_id: str) -> NextBallot: ...

    async def vote(self, comparison_id: str, ballot_id: str, choice: Choice) -> NextBallot: ...

    async def conclude(self, comparison_id: str) -> Comparison: ...


class ArtifactReader(Protocol):
    """`artifact` is the record's own, or that of its attached adapter's base."""

    async def manifest(self, record: Record, artifact: events.Artifact) -> Manifest: ...

    def read(
        self, record: Record, artifact: events.Artifact, name: str
    ) -> AsyncGenerator[bytes]: ...


class Transport(Protocol):
    async def submit(
        self, created: events.SubmissionCreated, hub_token: str | None, local: Collection[str]
    ) -> Record:
        """`local` names the fields that are folders of this machine."""

    async def submit_sweep(
        self, sweep: Sweep, hub_token: str | None, local: Collection[str], *, internal: bool
    ) -> list[Record]: ...

    async def keep_data(self, data: CalibrationData, developer: str | None) -> str:
        """Returns the digest by which that developer's submissions name it."""

    async def members(self, sweep_id: str) -> list[Record]:
        """In any order."""

    async def versions(self, stem: str, most: int) -> list[Record]:
        """The latest records whose ids are the stem and a version, in any order."""

    async def account(self) -> Account: ...

    async def ask(self, record: Record, request: events.Request) -> Record: ...

    async def get(self, submission_id: str) -> Record | None: ...

    async def newest(self, limit: int, skip: int) -> tuple[list[Record], int]: ...

    def records(self) -> AsyncGenerator[Record]:
        """Every record, in any order. One may come again."""

    def watch(self, submission_id: str) -> AsyncGenerator[Record]: ...

    def progress(self, submission_id: str) -> AsyncGenerator[Progress]: ...

    def logs(self, submission_id: str, *, follow: bool) -> AsyncGenerator[LogLine]: ...

    def tail(self, *, from_start: bool) -> AsyncGenerator[dict[str, Any]]: ...

    async def name_and_sleep(self, submission_id: str) -> tuple[str, bool]:
        """Anybody's model's name, and whether it is asleep. Raises unless it is serving."""

    async def chat(self, submission_id: str, conversation: Conversation) -> "Reply": ...

    async def leaderboard(self) -> list["Row"]: ...

    def votes(self, form: VoteFormat) -> AsyncGenerator[str]: ...

    async def keys(self) -> KeyRing: ...

    async def comparisons(self) -> ComparisonDesk: ...

    async def artifacts(self) -> ArtifactReader: ...


@contextlib.asynccontextmanager
async def open_transport(settings: Settings) -> AsyncIterator[Transport]:
    if (login := find_gateway(settings)) is None:
        if settings.key is not None and settings.nats_url is None:
            logging.getLogger(__name__).warning("The setting key is not used, as url is not set.")
        async with open_over_nats(settings) as over_nats:
            yield over_nats
    else:
        from modelyard.client.over_http import open_over_http  # only a gateway's users pay for it

        async with open_over_http(login) as over_http:
            yield over_http
