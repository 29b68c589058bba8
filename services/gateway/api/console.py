"""Serves the console's files, from memory."""

import hashlib
from pathlib import Path

from aiohttp import web

from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.console_files import FILES, TYPES


async def file(call: Call) -> web.Response:
    """The web console. Its files hold no data: it asks for that with the visitor's key."""
    name = call.request.match_info.get("file", "index.html")
    if name not in FILES:
        raise web.HTTPNotFound
    tag = f'"{hashlib.sha256(FILES[name].encode()).hexdigest()[:16]}"'
    headers = {"ETag": tag, "Cache-Control": "no-cache"}
    if call.request.headers.get("If-None-Match") == tag:
        return web.Response(status=304, headers=headers)
    kind = TYPES[Path(name).suffix]
    return web.Response(text=FILES[name], content_type=kind, headers=headers)
