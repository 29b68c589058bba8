"""Serves the console's files, from memory."""

import hashlib
from pathlib import Path

from aiohttp import web

from modelyard.services.gateway.calls import Call

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    path.name: path.read_bytes()
    for path in (Path(__file__).parent.parent / "console").iterdir()
    if path.suffix in _TYPES
}


async def file(call: Call) -> web.Response:
    """The web console. Its files hold no data: it asks for that with the visitor's key."""
    name = call.request.match_info.get("file", "index.html")
    if name not in _FILES:
        raise web.HTTPNotFound
    tag = f'"{hashlib.sha256(_FILES[name]).hexdigest()[:16]}"'
    headers = {"ETag": tag, "Cache-Control": "no-cache"}
    if call.request.headers.get("If-None-Match") == tag:
        return web.Response(status=304, headers=headers)
    kind = _TYPES[Path(name).suffix]
    return web.Response(body=_FILES[name], content_type=kind, charset="utf-8", headers=headers)
