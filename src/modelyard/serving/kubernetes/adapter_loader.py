"""The sidecar of a pod that takes adapters. It fetches one when a request first names it.

It passes every request on to the engine, which listens on the pod's loopback and has no S3 keys.
"""

import argparse
import asyncio
import contextlib
import json
import re
import shutil
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web

from modelyard.errors import ModelyardError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.serving import adapters
from modelyard.settings import Settings
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import DamagedArtifactError, fetch_whole
from modelyard.stores.opening import open_store
from modelyard.system.connections import never_connected
from modelyard.system.tasks import stop
from modelyard.system.threads import off_loop

_KEY = re.compile(r"\w[\w-]{0,199}", re.ASCII)
_FETCHED = ".fetched"
_BODY_BYTES = 2**26
# Not vLLM's routes for loading adapters, with which a caller could put other weights under a name.
_POSTS = ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")


class _NoSuchAdapterError(Exception):
    pass


@dataclass(frozen=True)
class Shelf:
    """The adapters that this pod holds, in the folder where vLLM looks for them."""

    store: ArtifactStore
    folder: Path
    base_digest: str
    base_path: str
    _fetches: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    async def require(self, key: str) -> None:
        if not _KEY.fullmatch(key):
            raise _NoSuchAdapterError(f"The model `{key[:200]}` does not exist.")
        if (self.folder / key).exists():
            return
        if key not in self._fetches:  # one for all who ask, which goes on if they hang up
            self._fetches[key] = asyncio.create_task(self._fetch(key))
            self._fetches[key].add_done_callback(lambda _: self._fetches.pop(key))
        await asyncio.shield(self._fetches[key])

    async def drop_deleted(self, engine: str) -> None:
        fetched = self.folder / _FETCHED
        for key in {each.name for each in fetched.glob("*")} - self._fetches.keys():
            if await self.store.read(key, MANIFEST_NAME) is None:
                for folder in (self.folder, fetched):
                    await off_loop(partial(shutil.rmtree, folder / key, ignore_errors=True))
                await adapters.unload(engine, key)

    async def _fetch(self, key: str) -> None:
        finished = await self.store.read(key, MANIFEST_NAME) is not None
        config = await self.store.read(key, adapters.CONFIG_NAME) if finished else None
        if config is None:
            raise _NoSuchAdapterError(adapters.not_stored(key))
        if json.loads(config).get("base_model_name_or_path") != self.base_digest:
            raise _NoSuchAdapterError(f"The adapter `{key}` was made for another base.")
        files = await fetch_whole(self.store, key, self.folder / _FETCHED / key)
        await off_loop(partial(adapters.lay, files, self.folder / key, self.base_path))


@dataclass(frozen=True)
class Proxy:
    shelf: Shelf
    session: aiohttp.ClientSession
    engine: str
    served_name: str

    async def post(self, request: web.Request) -> web.StreamResponse:
        try:
            name = json.loads(await request.read())["model"]
        except (ValueError, KeyError, TypeError):
            name = None
        if not isinstance(name, str):
            return _error(400, "Send a JSON object whose `model` names the base or an adapter.")
        try:
            if name != self.served_name:
                await self.shelf.require(name)
        except _NoSuchAdapterError as error:
            return _error(404, str(error))
        except DamagedArtifactError as error:
            return _error(adapters.DAMAGED, error.message)
        except (ModelyardError, OSError) as error:
            return _error(503, f"The pod cannot fetch the adapter: {error}")
        return await self.pass_on(request)

    async def pass_on(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        try:
            async with self.session.request(
                request.method,
                self.engine + request.rel_url.raw_path_qs,
                data=await request.read() or None,
                headers={"Content-Type": "application/json"},
            ) as answer:
                response.set_status(answer.status)
                response.headers["Content-Type"] = answer.headers.get("Content-Type", "text/plain")
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError) as error:
            if not response.prepared:
                status = 503 if never_connected(error) else 502  # by which a caller tries again
                return _error(status, f"The engine does not answer: {error}")
            if request.transport:
                request.transport.abort()  # or half a reply would pass for a whole one
        return response


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


async def _keep_tidy(shelf: Shelf, engine: str, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await shelf.drop_deleted(engine)
        except (ModelyardError, OSError) as error:
            sys.stderr.write(f"Deleted adapters are kept for now: {error}\n")


async def _application(given: argparse.Namespace) -> web.Application:
    settings, engine = Settings.load(), f"http://127.0.0.1:{given.engine_port}"
    held = contextlib.AsyncExitStack()
    store = await held.enter_async_context(open_store(settings, given.installation))
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM hangs up after 5 s
        timeout=aiohttp.ClientTimeout(),
    )
    await held.enter_async_context(session)
    shelf = Shelf(store, given.folder, given.base_digest, given.base_path)
    proxy = Proxy(shelf, session, engine, given.served_model_name)

    async def lifetime(_: web.Application) -> AsyncIterator[None]:
        async with held:
            tidying = asyncio.create_task(_keep_tidy(shelf, engine, settings.repair_seconds))
            yield
            await stop([tidying])

    application = web.Application(client_max_size=_BODY_BYTES)
    application.cleanup_ctx.append(lifetime)
    application.router.add_get("/{path:.*}", proxy.pass_on)
    application.add_routes(web.post(path, proxy.post) for path in _POSTS)
    return application


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("installation", "base-digest", "base-path", "served-model-name"):
        parser.add_argument(f"--{flag}", required=True)
    for flag, kind in (("folder", Path), ("port", int), ("engine-port", int)):
        parser.add_argument(f"--{flag}", type=kind, required=True)
    parser.add_argument("--host", help="default: every address of the pod")
    given = parser.parse_args()
    web.run_app(
        _application(given),
        host=given.host,
        port=given.port,
        access_log=None,
        keepalive_timeout=5,  # as vLLM's. An idle connection would hold up the pod's drain
        handler_cancellation=True,  # so that vLLM stops generating for a caller who has gone
    )


if __name__ == "__main__":
    main()
