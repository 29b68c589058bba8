"""The source that is a Hugging Face Hub repo: pinned to a commit, and read by byte range."""

import asyncio
import functools
import json
import logging
import os
import random
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
from huggingface_hub import constants, get_token, try_to_load_from_cache
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from yarl import URL

from modelyard.errors import PermanentError, TemporaryError
from modelyard.schemas.checkpoint_files import TEMPLATE_FOLDER, is_named_template, model_subfolders
from modelyard.services.quantizer.sources import (
    Source,
    SourceFile,
    open_folder,
    read_stretch,
    write_at,
)
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

T = TypeVar("T")

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 301.0  # the Hub counts requests in windows of five minutes
SILENCE_SECONDS = 30.0

_CONNECTIONS = 16
_STREAMS = 4  # one connection rarely fills a data centre's link
_SMALLEST_STREAM_BYTES = 32 << 20
_WRITE_BYTES = 4 << 20
_REMEMBERED_BYTES = 64 << 20
_CURE = "Check the network and HF_ENDPOINT, or try again later."

# Headers and small files by content, so that a resubmission asks the Hub only for access.
_remembered: dict[tuple[str, str, int, int], bytes] = {}


class _BusyError(Exception):
    """An answer that the next try may not get."""

    def __init__(self, reason: str, response: aiohttp.ClientResponse, cure: str = _CURE) -> None:
        super().__init__(reason)
        self.cure = cure
        retry_after = response.headers.get("Retry-After", "")
        self.seconds = float(retry_after) if retry_after.isdecimal() else 0.0
        if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
            self.seconds = limit.reset_in_seconds + 1.0  # as the header's are rounded down


async def _by_its_proxy(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Chosen anew after a redirect. `trust_env` would send the operator's .netrc too."""
    proxy = urllib.request.getproxies().get(request.url.scheme)
    if proxy and not urllib.request.proxy_bypass(request.url.host_port_subcomponent or ""):
        request.update_proxy(URL(proxy), None, None)
    return await send(request)


class _Repo:
    def __init__(self, url: str, name: str, revision: str, token: str | None) -> None:
        self.url, self.name, self.revision = url, name, revision
        self._headers = {"Accept-Encoding": "identity", "User-Agent": "modelyard"}
        if token:
            self._headers["Authorization"] = f"Bearer {token.strip()}"
        self.has_token, self.is_public = bool(token), False
        self._users = 0

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        if not self._users:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
                timeout=aiohttp.ClientTimeout(
                    sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS
                ),
                read_bufsize=1 << 20,
                middlewares=(_by_its_proxy,),
                requote_redirect_url=False,  # which would break the CDN's signature
            )
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                await self._session.close()

    async def api(self, route: str) -> Any:
        """A JSON answer, with the pages of a list joined."""

        async def get(url: str) -> tuple[Any, Any]:
            async with self._session.get(url, headers=self._headers) as response:
                self._check(response)
                following = response.links.get("next")
                return json.loads(await response.read()), following and following["url"]

        answer, more = await self._retried(lambda: get(f"{self.url}/api/models/{self.name}{route}"))
        while more and str(more).startswith(f"{self.url}/"):
            page, more = await self._retried(functools.partial(get, more))
            answer += page
        return answer

    async def stream(
        self, name: str, span: range, take: Callable[[int, bytes], Awaitable[None]]
    ) -> None:
        """Give `take` each offset and its bytes in order. A broken transfer goes on from there."""
        url = f"{self.url}/{self.name}/resolve/{self.revision}/{quote(name)}"
        position = span.start

        async def transfer() -> None:
            nonlocal position
            headers = self._headers | {"Range": f"bytes={position}-{span.stop - 1}"}
            async with self._session.get(url, headers=headers) as response:
                self._check(response, name)
                unwanted = 0 if response.status == 206 else position  # a mirror may ignore Range
                while unwanted:
                    unwanted -= len(await response.content.readexactly(min(unwanted, _WRITE_BYTES)))
                while position < span.stop:
                    count = min(span.stop - position, _WRITE_BYTES)
                    await take(position, await response.content.readexactly(count))
                    position += count

        if span:
            await self._retried(transfer, lambda: position)

    async def _retried(
        self, request: Callable[[], Awaitable[T]], progress: Callable[[], int] = int
    ) -> T:
        failures = 0
        while True:
            before = progress()
            try:
                return await request()
            except (
                _BusyError,
                aiohttp.ClientError,
                asyncio.IncompleteReadError,
                json.JSONDecodeError,
                TimeoutError,
            ) as error:
                failures = 1 if progress() > before else failures + 1
                # aiohttp's own messages may hold a signed URL.
                reason, cure, asked = type(error).__name__, _CURE, 0.0
                if isinstance(error, _BusyError):
                    reason, cure, asked = str(error), error.cure, error.seconds
                if asked > LONGEST_PAUSE_SECONDS:
                    raise TemporaryError(
                        "hub_unavailable",
                        f"The Hub asks to be left alone for {asked:.0f} s ({reason}). {cure}",
                    ) from error
                if failures == ATTEMPTS:
                    raise TemporaryError(
                        "hub_unavailable",
                        f"The Hub failed {ATTEMPTS} times in a row on {self.name} ({reason}). "
                        f"{cure}",
                    ) from error
                pause = FIRST_PAUSE_SECONDS * 2**failures * random.uniform(0.25, 0.5)
                if asked > pause:
                    logging.getLogger(__name__).warning("Waiting %.0f s for the Hub.", asked)
                await asyncio.sleep(max(pause, asked))

    def _check(self, response: aiohttp.ClientResponse, file: str | None = None) -> None:
        status, code = response.status, response.headers.get("X-Error-Code")
        if status < 300:
            return
        if status == 429:
            cure = "Try again later. With HF_TOKEN set, its rate limit is higher."
            raise _BusyError("HTTP 429", response, cure)
        if status == 408 or status >= 500:
            raise _BusyError(f"HTTP {status}", response)
        if file and status in (401, 403) and response.history and not code:
            # The Hub has granted access by its redirect. The next try gets a new signature.
            host = response.url.host
            cure = f"Check that no proxy or firewall blocks {host}, or try again later."
            raise _BusyError(f"HTTP {status} from its CDN", response, cure)
        if code == "EgressLimitReached":
            raise PermanentError(
                "hub_unavailable",
                f"The Hub refuses {self.name}, as the account has used up its downloads. "
                "Raise its allowance on the Hub, or set HF_TOKEN to another account's token.",
            )
        if code == "RevisionNotFound":
            raise PermanentError(
                "no_such_revision",
                f"{self.name} has no revision {self.revision!r}. Give a branch, tag or commit "
                "of that repo.",
            )
        if code == "GatedRepo" or (file and status in (401, 403)):
            raise PermanentError(
                "gated_model",
                f"{self.name} is gated. Accept its terms on the Hub, and set HF_TOKEN to a token "
                "of that account.",
            )
        if file:
            raise PermanentError(
                "missing_file",
                f"The Hub lists {file} in {self.name} but answers HTTP {status} for it. Upload "
                "it again.",
            )
        # A mirror may not say whether it is the repo or the revision that it lacks.
        wanted = self.name if self.revision == "main" else f"{self.name}@{self.revision}"
        raise PermanentError(
            "no_such_model",
            f"{wanted} was not found on the Hub (HTTP {status}). Check the spelling; for a "
            "private repo, set HF_TOKEN to a token that can read it. If you meant a folder, "
            "check its path.",
        )


@dataclass(eq=False)
class HubFile(SourceFile):
    repo: _Repo = field(kw_only=True)
    object_id: str = field(kw_only=True)

    async def read(self, offset: int, size: int) -> bytes:
        key = self.repo.url, self.object_id, offset, size
        data = _remembered.pop(key, None) or await self.read_bulk(offset, size)
        _remembered[key] = data
        while sum(map(len, _remembered.values())) > _REMEMBERED_BYTES:
            del _remembered[next(iter(_remembered))]
        return data

    async def read_bulk(self, offset: int, size: int) -> bytes:
        if (path := self.path) is not None:
            return await off_loop(lambda: read_stretch(path, offset, size))
        return await self.fetch(offset, size)

    async def fetch(self, offset: int, size: int) -> bytes:
        """A stretch of the file, from the Hub itself."""
        pieces: list[bytes] = []

        async def take(_: int, data: bytes) -> None:
            pieces.append(data)

        await self.repo.stream(self.name, range(offset, min(offset + size, self.size)), take)
        return b"".join(pieces)

    async def content_id(self) -> str:
        return self.object_id

    async def download(self, span: range, into: Path, advance: Callable[[int], None]) -> None:
        with await off_loop(lambda: into.open("wb", buffering=0)) as file:

            async def take(offset: int, data: bytes) -> None:
                await off_loop(lambda: write_at(file.fileno(), data, offset - span.start))
                advance(len(data))

            step = max(-(-len(span) // _STREAMS), _SMALLEST_STREAM_BYTES)
            await together(
                self.repo.stream(self.name, span[start : start + step], take)
                for start in range(0, len(span), step)
            )


async def open_repo(name: str, revision: str | None, token: str | None, url: str | None) -> Source:
    """List the repo at the commit that `revision` names now, and prove that it can be read."""
    if constants.HF_HUB_OFFLINE and url is None:
        return await off_loop(lambda: _open_snapshot(name, revision))
    url = url or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    token = await off_loop(get_token) if token is None else token
    repo = _Repo(url.rstrip("/"), name, revision or "main", token)
    async with repo.connected():
        try:
            listed, subfolders = await _pin_and_list(repo)
        except (AttributeError, KeyError, TypeError) as error:
            raise TemporaryError(
                "hub_unavailable", f"The answer about {name} is not a Hub's. Check HF_ENDPOINT."
            ) from error
        files = await off_loop(lambda: [_hub_file(repo, *entry) for entry in listed])
        # Anyone may list a gated repo and read its card, and the cache proves no right either.
        if probe := next((file for file in files if file.name.endswith("config.json")), None):
            await probe.fetch(0, 1)
    by_name: dict[str, SourceFile] = {file.name: file for file in files}
    return Source(name, repo.revision, by_name, repo.connected, subfolders, repo.is_public)


async def _pin_and_list(repo: _Repo) -> tuple[list[tuple[str, int, str | None]], list[str]]:
    """The name, size and id of each file that may be read, and the subfolders with a model."""
    info = await repo.api(f"/revision/{quote(repo.revision, safe='')}?blobs=true")
    repo.revision = info["sha"]
    repo.is_public = info.get("private", repo.has_token) is False  # a mirror may not say
    entries = info.get("siblings") or []
    paths = [entry["rfilename"] for entry in entries]  # a tree has only one level
    if not entries or any(entry.get("size") is None for entry in entries):  # as on some mirrors
        tree = await repo.api(f"/tree/{repo.revision}")
        if any(f"{entry['path']}/" == TEMPLATE_FOLDER for entry in tree):
            tree += await repo.api(f"/tree/{repo.revision}/{TEMPLATE_FOLDER.rstrip('/')}")
        entries = [entry for entry in tree if entry["type"] == "file"]
    listed = []
    for entry in entries:
        name, lfs = entry.get("rfilename") or entry["path"], entry.get("lfs") or {}
        object_id = lfs.get("sha256") or lfs.get("oid") or entry.get("blobId") or entry.get("oid")
        if "/" not in name or is_named_template(name):
            listed.append((name, entry["size"], object_id))
    return listed, model_subfolders(paths)


def _hub_file(repo: _Repo, name: str, size: int, object_id: str | None) -> HubFile:
    cached = try_to_load_from_cache(repo.name, name, revision=repo.revision)
    whole = isinstance(cached, str) and Path(cached).stat().st_size == size
    if not object_id or "*" in object_id:  # the Hub masks some ids with asterisks
        object_id = f"{repo.name}@{repo.revision}/{name}"
    return HubFile(name, size, Path(str(cached)) if whole else None, repo=repo, object_id=object_id)


def _open_snapshot(name: str, revision: str | None) -> Source:
    for config in ("config.json", "adapter_config.json"):
        if isinstance(cached := try_to_load_from_cache(name, config, revision=revision), str):
            snapshot = Path(cached).parent
            return replace(open_folder(str(snapshot)), name=name, revision=snapshot.name)
    raise PermanentError(
        "no_such_model",
        f"{name} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. Unset it.",
    )
