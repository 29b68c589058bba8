"""Lets pages from the origins that the operator lists call the gateway."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

_REMEMBER_SECONDS = 600


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    """A key travels in a header and never in a cookie, so no credentials are allowed."""

    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and ("*" in origins or origin in origins)

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not is_allowed(request):
            return await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, PUT",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": str(_REMEMBER_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def tell(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            allowed = "*" if "*" in origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = allowed
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Should-Retry"

    if origins:
        app.middlewares.append(preflight)
        app.on_response_prepare.append(tell)
