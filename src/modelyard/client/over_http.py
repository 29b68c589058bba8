"""The transport that goes through a gateway, with the rights of one key."""

import contextlib
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from modelyard.arena.leaderboard import Row
from modelyard.client.account import Account
from modelyard.client.comparisons_over_http import ComparisonsOverHttp
from modelyard.client.connection import Connection, connect, path
from modelyard.client.login import Login
from modelyard.client.submissions import local_folders
from modelyard.client.uploading import upload
from modelyard.errors import PermanentError
from modelyard.schemas import events
from modelyard.schemas.arena import MOST_TEXT_BYTES, VoteFormat
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.calibration import CalibrationData
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.keys import Key, Role
from modelyard.schemas.prompting import Conversation
from modelyard.schemas.record import Ledger, Record
from modelyard.schemas.submission import Submission
from modelyard.schemas.sweep import Sweep
from modelyard.state.journal import LogLine, Progress

if TYPE_CHECKING:
    from modelyard.inference.chat import Reply

_PAGE = 500
_CHAT_SECONDS = 3600  # the gateway's own limit comes first
_ONLY_ONCE = ("redeploy", "evaluate")
_NO_LEDGER = Ledger(admission_key="", generation_sequence=0, request_sequence=0)


@dataclass(frozen=True)
class OverHttp:
    _gateway: Connection

    async def submit(
        self, created: events.SubmissionCreated, hub_token: str | None, local: Collection[str]
    ) -> Record:
        _check_uploadable(created, local)
        body = created.submission.model_dump(mode="json") | {"hf_auth_token": hub_token}
        return _record(
            await self._send("/models/submit", body, local, created.is_internal_developer)
        )

    async def submit_sweep(
        self, sweep: Sweep, hub_token: str | None, local: Collection[str], *, internal: bool
    ) -> list[Record]:
        for member in sweep.members():
            _check_uploadable(member, local_folders(member) & {*local})
        if "model_repo" in local and sweep.common.submission_id is None:
            await self._require_room(sweep.size)  # with ids, some may be there from an earlier try
        body = sweep.common.model_dump(mode="json", exclude_unset=True)
        body |= {"sweep": to_jsonable_python(sweep.values), "hf_auth_token": hub_token}
        made = await self._send("/sweeps", body, local, internal)
        return [_record(each) for each in made["records"]]

    async def keep_data(self, data: CalibrationData, developer: str | None) -> str:
        body, query = data.model_dump(mode="json"), {"developer_uid": developer or ""}
        kept = await self._gateway.call("POST", "/calibration-data", json=body, params=query)
        return str(kept["calibration_data"])

    async def members(self, sweep_id: str) -> list[Record]:
        found, _ = await self.newest(sys.maxsize, 0, sweep_id=sweep_id)
        return [record for record in found if record.submission.sweep_id == sweep_id]

    async def versions(self, stem: str, most: int) -> list[Record]:
        found, _ = await self.newest(most, 0, search=f"{stem}_v")
        return [record for record in found if record.submission_id.startswith(f"{stem}_v")]

    async def account(self) -> Account:
        me = await self._gateway.call("GET", "/me")
        if me["most_live_models"] is None:
            return Account()
        return Account(
            me["name"], me["live_models"], me["most_live_models"], me.get("upload_bytes_left")
        )

    async def ask(self, record: Record, request: events.Request) -> Record:
        verb, options = request.subject.removeprefix("submission."), dict[str, Any]()
        if isinstance(request, events.StageRetry):
            verb, options = "evaluate", {"params": {"stage": request.stage}}
        elif isinstance(request, events.SubmissionPin):
            options = {"json": {"pinned": request.pinned}}
        route, repeatable = path("models", record.submission_id, verb), verb not in _ONLY_ONCE
        return _record(await self._gateway.call("POST", route, repeatable=repeatable, **options))

    async def get(self, submission_id: str) -> Record | None:
        try:
            if is_submission_id(submission_id):
                return _record(await self._gateway.call("GET", _of(submission_id)))
        except PermanentError as error:
            if error.code != "not_found":
                raise
        return None

    async def newest(self, limit: int, skip: int, **only: str) -> tuple[list[Record], int]:
        found: dict[str, Record] = {}  # a new submission pushes one into the next page as well
        while True:
            wanted = min(_PAGE, limit - len(found))
            query = {"limit": max(1, wanted), "offset": skip, **only}
            page = await self._gateway.call("GET", "/records", params=query)
            found |= {each["submission_id"]: _record(each) for each in page["records"][:wanted]}
            skip += wanted
            if len(found) >= limit or skip >= page["total"]:
                return list(found.values()), page["total"]

    async def records(self) -> AsyncGenerator[Record]:
        for record in (await self.newest(sys.maxsize, 0))[0]:
            yield record

    async def watch(self, submission_id: str) -> AsyncGenerator[Record]:
        last = None
        async with self._following("models", submission_id, "watch") as stream:
            async for event, data in stream:
                if event == "record" and data != last:  # each new connection begins with one
                    yield _record(last := data)

    async def progress(self, submission_id: str) -> AsyncGenerator[Progress]:
        async with self._following("models", submission_id, "watch") as stream:
            async for event, data in stream:
                if event == "progress":
                    yield Progress.model_validate(data)

    async def logs(self, submission_id: str, *, follow: bool) -> AsyncGenerator[LogLine]:
        if not follow:
            for line in (await self._gateway.call("GET", _of(submission_id)))["logs"]:
                yield LogLine.model_validate(line)
            return
        async with self._following("models", submission_id, "logs") as stream:
            async for _, line in stream:
                yield LogLine.model_validate(line)

    async def tail(self, *, from_start: bool) -> AsyncGenerator[dict[str, Any]]:
        async with self._following("events", after=0 if from_start else "") as stream:
            async for _, event in stream:
                yield event

    async def name_and_sleep(self, submission_id: str) -> tuple[str, bool]:
        model = await self._gateway.call("GET", path("v1", "models", submission_id))
        if not model["ready"]:
            raise PermanentError("not_deployed", f"{submission_id} is not serving right now.")
        return str(model["model_name"]), bool(model.get("asleep"))

    async def chat(self, submission_id: str, conversation: Conversation) -> "Reply":
        from modelyard.inference.chat import Reply  # slow, and only chat needs it

        route, body = path("models", submission_id, "reply"), conversation.model_dump(mode="json")
        reply = await self._gateway.call("POST", route, json=body, seconds=_CHAT_SECONDS)
        return TypeAdapter(Reply).validate_python(reply)

    async def leaderboard(self) -> list[Row]:
        rows = await self._gateway.call("GET", "/leaderboard")
        return [Row.model_validate(row) for row in rows.values()]

    async def votes(self, form: VoteFormat) -> AsyncGenerator[str]:
        query = {"format": form, "notes": "true"}
        longest = 4 * MOST_TEXT_BYTES  # JSON's escapes can triple a row
        async with self._gateway.open(
            "GET", "/votes", params=query, read_bufsize=longest
        ) as response:
            async for line in response.content:
                yield line.decode()

    async def keys(self) -> "_Keys":
        return _Keys(self._gateway)

    async def comparisons(self) -> ComparisonsOverHttp:
        return ComparisonsOverHttp(self._gateway)

    async def artifacts(self) -> "_Artifacts":
        return _Artifacts(self._gateway)

    async def _send(
        self, route: str, body: dict[str, Any], local: Collection[str], internal: bool
    ) -> Any:
        query = {"internal": str(internal)}
        send = partial(self._gateway.call, "POST", route, params=query, repeatable=False)
        if "model_repo" not in local:
            return await send(json=body)

        async def upload_and_send() -> Any:
            has_base = bool(body.get("base_model") or "base_model" in body.get("sweep", ()))
            uploaded = await upload(self._gateway, Path(body["model_repo"]), has_base=has_base)
            return await send(json=body | {"model_repo": uploaded})

        try:
            return await upload_and_send()
        except PermanentError as error:
            if error.code != "upload_gone":
                raise
        return await upload_and_send()  # the last user of the same files was being torn down

    async def _require_room(self, size: int) -> None:
        """Refuse before a long upload what the gateway would refuse after it."""
        _, live, most, _ = await self.account()
        if most is not None and live + size > most:
            raise PermanentError(
                "quota_reached",
                f"A sweep of {size} does not fit: {live} of your {most} places are "
                "in use. Try fewer values, or deactivate or tear down others first.",
            )

    def _following(
        self, *parts: str, **query: Any
    ) -> contextlib.aclosing[AsyncGenerator[tuple[str, Any]]]:
        return contextlib.aclosing(self._gateway.follow(path(*parts), **query))


@dataclass(frozen=True)
class _Keys:
    _gateway: Connection

    async def create(
        self, name: str, role: Role, *, live_models: int | None = None
    ) -> tuple[Key, str]:
        body = {"name": name, "role": role, "live_models": live_models}
        made = await self._gateway.call("POST", "/keys/create", json=body, repeatable=False)
        return Key.model_validate(made["key"]), made["secret"]

    async def revoke(self, which: str) -> list[Key]:
        body = {"which": which}
        revoked = await self._gateway.call("POST", "/keys/revoke", json=body, repeatable=False)
        return [Key.model_validate(key) for key in revoked]

    async def sign_in_link(self, gateway_url: str) -> str:
        made = await self._gateway.call("POST", "/keys/link", json={"gateway_url": gateway_url})
        return str(made["sign_in_url"])

    async def list(self) -> list[Key]:
        return [Key.model_validate(key) for key in await self._gateway.call("GET", "/keys")]


@dataclass(frozen=True)
class _Artifacts:
    _gateway: Connection

    async def manifest(self, record: Record, artifact: events.Artifact) -> Manifest:
        route = _of(record.submission_id) + path("artifacts", artifact.digest)
        return Manifest.model_validate(await self._gateway.call("GET", route))

    def read(self, record: Record, artifact: events.Artifact, name: str) -> AsyncGenerator[bytes]:
        route = _of(record.submission_id) + path("artifacts", artifact.digest, name)
        return self._gateway.download(route)


@contextlib.asynccontextmanager
async def open_over_http(login: Login) -> AsyncIterator[OverHttp]:
    async with connect(login) as connection:
        yield OverHttp(connection)


def _check_uploadable(submission: Submission, local: Collection[str]) -> None:
    if field := min({*local} - {"model_repo"}, default=None):
        raise PermanentError(
            "bad_submission",
            f"{field} is the folder {getattr(submission, field)}, and only the model is uploaded. "
            "Put it on the Hub, and give its id.",
        )
    if "model_repo" in local and submission.revision:
        message = f"{submission.model_repo} is a folder, which has no revisions. Leave it out."
        raise PermanentError("bad_submission", message)


def _of(submission_id: str) -> str:
    return path("models", submission_id)


def _record(public: dict[str, Any]) -> Record:
    """The ledger is the services' own, and no gateway shows it."""
    return Record.model_validate(public | {"ledger": _NO_LEDGER}, extra="ignore")
