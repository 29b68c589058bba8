"""Requests to a gateway: its errors as modelyard's, and streams that outlast a cut."""

import asyncio
import contextlib
import json
import logging
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from modelyard.client.login import Login
from modelyard.errors import BusyError, ModelyardError, PermanentError, TemporaryError

log = logging.getLogger(__name__)

SHORT_PATIENCE_SECONDS = 30.0
LONG_PATIENCE_SECONDS = 600.0
"""For what runs unattended: an upload, or following."""

_UNREACHABLE, _CUT = "gateway_unreachable", "gateway_cut"
_NOTHING_DONE = (_UNREACHABLE, "rate_limited", "bus_unreachable")
_MAY_PASS = (*_NOTHING_DONE, _CUT, "gateway_timeout", "store_unreachable", "store_failed")
_STREAM = aiohttp.ClientTimeout(sock_connect=10, sock_read=50)  # a gateway writes every 15 s
_LONGEST_LINE = 2 * 2**20  # a record fits one NATS message


def path(*parts: object) -> str:
    return "".join(f"/{quote(str(part), safe='')}" for part in parts)


class Connection:
    def __init__(self, session: aiohttp.ClientSession, login: Login) -> None:
        self.url = login.url
        self._session = session
        self._headers = {"Authorization": f"Bearer {login.key}"}
        self._has_answered = False
        self._is_away = False

    async def call(
        self,
        method: str,
        route: str,
        *,
        repeatable: bool = True,
        seconds: float = 60,
        patience: float = SHORT_PATIENCE_SECONDS,
        **options: Any,
    ) -> Any:
        """The JSON answer. An attempt may take `seconds`, and failures go on for `patience`.

        Unless it is `repeatable`, a request that may have arrived is not sent again.
        """
        since, timeout = None, aiohttp.ClientTimeout(total=seconds, sock_connect=10)
        while True:
            try:
                async with self.open(method, route, timeout=timeout, **options) as response:
                    if response.content_type != "application/json":
                        raise self._stranger(response)
                    return await response.json()
            except ModelyardError as error:
                if not repeatable and error.code == _CUT:
                    doubt = "The request may have been carried out: look before you repeat it."
                    raise TemporaryError(_CUT, f"{error.message} {doubt}") from error
                if not repeatable and error.code not in _NOTHING_DONE:
                    raise
                since = await self._pause(error, since, patience)

    async def follow(self, route: str, **query: Any) -> AsyncGenerator[tuple[str, Any]]:
        """Server-sent events, each as its name and data. After a cut it goes on from the last."""
        since, resume = None, dict[str, str]()
        while True:
            try:
                async with self.open("GET", route, headers=resume, params=query) as response:
                    if response.content_type != "text/event-stream":
                        raise self._stranger(response)
                    since, fields = None, dict[str, str]()
                    async for line in response.content:
                        if line != b"\n":  # until that, a cut may have left the event in half
                            name, _, value = line.decode(errors="replace").partition(": ")
                            fields[name] = value.removesuffix("\n")
                            continue
                        if "id" in fields:
                            resume["Last-Event-ID"] = fields["id"]
                        if "data" in fields:
                            yield fields["event"], json.loads(fields["data"])
                        fields = {}
                raise TemporaryError(_CUT, f"{self.url} has ended the stream.")
            except ModelyardError as error:
                since = await self._pause(error, since, LONG_PATIENCE_SECONDS)

    async def download(self, route: str) -> AsyncGenerator[bytes]:
        """A file, in chunks. After a cut it goes on from the last."""
        since, offset = None, 0
        while True:
            try:
                async with self.open("GET", route, params={"offset": offset}) as response:
                    async for chunk in response.content.iter_any():
                        since, offset = None, offset + len(chunk)
                        yield chunk
                return
            except ModelyardError as error:
                since = await self._pause(error, since, LONG_PATIENCE_SECONDS)

    @contextlib.asynccontextmanager
    async def open(
        self, method: str, route: str, *, headers: dict[str, str] | None = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One attempt. No redirect is followed, so that the key goes nowhere else."""
        headers = self._headers | (headers or {})
        try:
            async with self._session.request(
                method, self.url + route, headers=headers, allow_redirects=False, **options
            ) as response:
                if response.status != 200:
                    raise await self._refusal(response)
                self._has_answered, self._is_away = True, False
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise TemporaryError(
                _UNREACHABLE,
                f"The gateway at {self.url} cannot be reached ({error}). Check the URL and the "
                "network.",
            ) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = type(error).__name__
            raise TemporaryError(_CUT, f"The connection to {self.url} broke ({cause}).") from error

    async def _refusal(self, response: aiohttp.ClientResponse) -> ModelyardError:
        try:
            problem = json.loads(await response.read())["error"]
            code, message = str(problem["code"]), str(problem["message"])
        except (ValueError, LookupError, TypeError):
            return self._stranger(response)
        self._has_answered = True
        if message.startswith("There is no such route."):
            cure = "Check the URL's path. If it is right, ask the operator to upgrade."
            return PermanentError("no_route", f"{self.url} has no route for this. {cure}")
        if response.headers.get("X-Should-Retry") == "false":
            return PermanentError(code, message)
        return (BusyError if response.status == 429 else TemporaryError)(code, message)

    def _stranger(self, response: aiohttp.ClientResponse) -> ModelyardError:
        said = f"{self.url} answered HTTP {response.status}"
        if response.status in (408, 429, 502, 503, 504):
            return TemporaryError(_CUT, f"{said}: its proxy does not reach the gateway.")
        if response.status == 413:
            cure = "The operator must let its proxy pass bodies of 4 MiB."
        elif moved := response.headers.get("Location"):
            cure = f"It points to {moved[:200]}. If that is the gateway, give its address."
        else:
            cure = "Give the address of a modelyard gateway."
        return PermanentError("not_a_gateway", f"{said}, and not as a gateway does. {cure}")

    async def _pause(self, error: ModelyardError, since: float | None, patience: float) -> float:
        """Wait before the next attempt, or raise. An address that never answered gets none."""
        since = since or time.monotonic()
        waited = time.monotonic() - since
        if error.code not in _MAY_PASS or not self._has_answered or waited > patience:
            raise error
        if not self._is_away and error.code != "rate_limited":
            self._is_away = True
            log.warning("%s Trying again for up to %.0f s.", error.message, patience)
        await asyncio.sleep(min(0.1 + waited / 2, 5))
        return since


@contextlib.asynccontextmanager
async def connect(login: Login) -> AsyncIterator[Connection]:
    # aiohttp's trust_env would also send a password from ~/.netrc.
    parts = urlsplit(login.url)
    direct = urllib.request.proxy_bypass(parts.netloc)
    proxy = None if direct else urllib.request.getproxies().get(parts.scheme)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # or streams could use up every connection
        proxy=proxy,
        timeout=_STREAM,
        read_bufsize=_LONGEST_LINE,
    ) as session:
        yield Connection(session, login)
