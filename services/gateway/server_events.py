"""Writes server-sent events."""

import asyncio
from typing import Any, NoReturn, Self

from aiohttp import web
from pydantic_core import to_json

_KEEP_ALIVE_SECONDS = 15


class EventStream:
    def __init__(self, response: web.StreamResponse) -> None:
        self.response = response

    @classmethod
    async def open(cls, request: web.Request) -> Self:
        headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        return cls(response)

    async def send(
        self, data: Any, *, event: str | None = None, event_id: int | None = None
    ) -> None:
        await self.write(id=event_id, event=event, data=to_json(data, inf_nan_mode="null").decode())

    async def write(self, **fields: object) -> None:
        lines = (f"{name}: {value}\n" for name, value in fields.items() if value is not None)
        await self.response.write(f"{''.join(lines)}\n".encode())

    async def keep_alive(self) -> NoReturn:
        """Keeps proxies from closing a quiet stream."""
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            await self.response.write(b":\n\n")
