"""Serves the console's files, from memory, and a comparison's answer as one of its pages."""

import hashlib
from pathlib import Path

from aiohttp import web

from modelyard.services.gateway.api import comparisons
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.console_files import FILES, TYPES
from modelyard.services.gateway.report_page import report_page
from modelyard.system.threads import off_loop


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


async def report_file(call: Call) -> web.StreamResponse:
    """A comparison's report as one HTML file, which opens from disk."""
    report = await comparisons.report(call)
    saved = {
        "Content-Disposition": f'attachment; filename="{report.comparison.comparison_id}.html"'
    }
    page = await off_loop(lambda: report_page(report))
    return web.Response(text=page, content_type="text/html", headers=saved)
