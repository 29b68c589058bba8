"""A stand-in for the Hugging Face Hub on loopback, which can be slow, gated or broken.

It serves the model info, tree and resolve routes, and redirects weights as the Hub does to its
CDN. It proves nothing about Xet storage, or about the real Hub's rate limits.
"""

import asyncio
import hashlib
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

_PIECE_BYTES = 256 << 10
_TREE_PAGE = 3


@dataclass
class _Repo:
    token: str | None
    gated: bool
    refs: dict[str, str] = field(default_factory=dict)
    commits: dict[str, dict[str, tuple[Path, str]]] = field(default_factory=dict)


class HubStandin:
    """Use as `with HubStandin() as hub`, then `hub.publish("org/name", folder)` and `hub.url`.

    `faults` is a list that each request for weights takes one from: an HTTP status, "stall",
    "cut" (half of the body), or None. `sent` counts the bytes served, by file name, and
    `logins` holds each Authorization header.
    """

    def __init__(self, *, bytes_per_second=None, sizes_in_info=True, ranges=True, host="127.0.0.1"):
        self.bytes_per_second, self.sizes_in_info = bytes_per_second, sizes_in_info
        self.ranges, self._host = ranges, host
        self.faults, self.sent = [], {}
        self.logins = set()
        self._repos = {}
        self._link_free_at = 0.0

    def publish(self, name, folder, *, branch="main", token=None, gated=False):
        """Serve the folder as a new commit, and return that. A token makes it private or gated."""
        files = {}
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            with path.open("rb") as file:
                oid = hashlib.file_digest(file, "sha256").hexdigest()
            files[path.relative_to(folder).as_posix()] = path, oid
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        repo = self._repos.setdefault(name, _Repo(token, gated))
        repo.commits[commit] = files
        repo.refs |= {branch: commit, commit: commit}
        return commit

    def __enter__(self):
        app = web.Application()
        app.router.add_get("/api/models/{org}/{name}", self._info)
        app.router.add_get("/api/models/{org}/{name}/revision/{revision}", self._info)
        app.router.add_get("/api/models/{org}/{name}/tree/{revision}", self._tree)
        app.router.add_get("/{org}/{name}/resolve/{revision}/{file:.+}", self._resolve)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        self._call(self._runner.setup())
        self._call(web.TCPSite(self._runner, self._host, 0).start())
        self.url = f"http://{self._host}:{self._runner.addresses[0][1]}"
        return self

    def __exit__(self, *_):
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _commit(self, request, *, reading=False):
        route = request.match_info
        self.logins.add(request.headers.get("Authorization"))
        repo = self._repos.get(f"{route['org']}/{route['name']}")
        allowed = repo and (
            repo.token is None or request.headers.get("Authorization") == f"Bearer {repo.token}"
        )
        if not allowed and not (repo and repo.gated):
            raise web.HTTPUnauthorized(headers={"X-Error-Code": "RepoNotFound"})
        if not allowed and reading:
            raise web.HTTPUnauthorized(headers={"X-Error-Code": "GatedRepo"})
        commit = repo.refs.get(route.get("revision", "main"))
        if commit is None:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        return commit, repo.commits[commit]

    async def _info(self, request):
        commit, files = self._commit(request)
        siblings = [
            {"rfilename": name}
            | ({"size": path.stat().st_size, "blobId": oid} if self.sizes_in_info else {})
            for name, (path, oid) in files.items()
        ]
        repo = self._repos["{org}/{name}".format(**request.match_info)]
        private = repo.token is not None and not repo.gated
        return web.json_response({"sha": commit, "siblings": siblings, "private": private})

    async def _tree(self, request):
        entries = [
            {"type": "file", "path": name, "size": path.stat().st_size, "oid": oid}
            for name, (path, oid) in self._commit(request)[1].items()
        ]
        start = int(request.query.get("cursor", 0))
        end = start + _TREE_PAGE
        link = {"Link": f'<{request.url.with_query(cursor=end)}>; rel="next"'}
        return web.json_response(entries[start:end], headers=link if end < len(entries) else {})

    async def _resolve(self, request):
        name, files = request.match_info["file"], self._commit(request, reading=True)[1]
        if name not in files:
            raise web.HTTPNotFound(headers={"X-Error-Code": "EntryNotFound"})
        weights = name.endswith((".safetensors", ".bin"))
        if weights and "cdn" not in request.query:
            raise web.HTTPFound(request.url.with_query(cdn=1))
        fault = self.faults.pop(0) if weights and self.faults else None
        if fault == "stall":
            await asyncio.Event().wait()
        if isinstance(fault, int):
            return web.Response(status=fault, headers={"Retry-After": "0"})
        return await self._send(request, files[name][0], cut=fault == "cut")

    async def _send(self, request, path, *, cut):
        size, ranged = path.stat().st_size, self.ranges and "Range" in request.headers
        span = range(size)[request.http_range] if ranged else range(size)
        response = web.StreamResponse(status=206 if ranged else 200)
        if ranged:
            response.headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        response.content_length = len(span)
        await response.prepare(request)
        left = len(span) // 2 if cut else len(span)
        with path.open("rb") as file:
            file.seek(span.start)
            while piece := file.read(min(left, _PIECE_BYTES)):
                await self._throttle(len(piece))
                self.sent[path.name] = self.sent.get(path.name, 0) + len(piece)
                await response.write(piece)
                left -= len(piece)
        if cut:
            request.transport.close()
        return response

    async def _throttle(self, count):
        """All connections share one link, which can make up for 10 ms of oversleeping."""
        if self.bytes_per_second:
            now = time.monotonic()
            self._link_free_at = max(self._link_free_at, now - 0.01) + count / self.bytes_per_second
            await asyncio.sleep(self._link_free_at - now)
