"""Lets a gateway that is told to stop lose no request."""

import asyncio
import contextlib
import time

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

_QUIET_SECONDS = 5


class Drain:
    """A stopping pod gets requests until every node and proxy has heard of that.

    So it answers on, and asks each caller to connect anew. To just close a connection that is kept
    alive would lose the request that is on its way there.
    """

    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._quiet_seconds = min(_QUIET_SECONDS, grace_seconds / 4)
        self._is_draining = False
        self._open = 0
        self._busy_at = 0.0

    def watching(self, app: web.Application) -> web.Application:
        app.middlewares.insert(0, self._counted)
        app.on_response_prepare.append(self._send_away)
        return app

    async def until_quiet(self) -> None:
        self._is_draining, self._busy_at = True, time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._grace_seconds):
                while self._open or time.monotonic() < self._busy_at + self._quiet_seconds:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    @web.middleware
    async def _counted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == hdrs.METH_GET:  # a watch never ends, and a read can be repeated
            return await handler(request)
        self._open += 1
        try:
            return await handler(request)
        finally:
            self._open -= 1
            self._busy_at = time.monotonic()

    async def _send_away(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._is_draining:
            response.force_close()
            response.headers[hdrs.CONNECTION] = "close"
