"""A loopback server before a judge, which spoils the calls that it is told to."""

import asyncio
import time

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer


def says(content, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return web.json_response({"choices": [choice]})


def refuses(status, message="No.", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


STALL, DROP = "stall", "drop"


class JudgeProxy:
    """Each call takes the next of `faults`, or else what `rule` gives, or else goes upstream."""

    def __init__(self, upstream=None, root="/v1"):
        self.faults, self.rule, self.models = [], lambda _body: None, ["wise"]
        self.bodies, self.times = [], []
        self._upstream, self._root, self._answers = upstream, root, {}

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get(f"{self._root}/models", self._list)
        app.router.add_post(f"{self._root}/chat/completions", self._chat)
        self._server, self._session = TestServer(app), aiohttp.ClientSession()
        await self._server.start_server()
        self.url = f"http://127.0.0.1:{self._server.port}"
        return self

    async def __aexit__(self, *_):
        await self._server.close()
        await self._session.close()

    async def _list(self, request):
        if self._upstream:
            return await self._forward(request)
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def _chat(self, request):
        self.bodies.append(body := await request.json())
        self.times.append(time.monotonic())
        fault = self.faults.pop(0) if self.faults else self.rule(body)
        if fault is DROP:
            request.transport.close()
        if fault in (STALL, DROP):
            await asyncio.Event().wait()  # until the connection ends
        if fault is not None:
            return fault
        return await self._forward(request) if self._upstream else says('{"verdict": "A"}')

    async def _forward(self, request):
        """A request that it has seen is answered at once, so that no test hangs on a speed."""
        kept = ("Authorization", "Content-Type")
        headers = {name: request.headers[name] for name in kept if name in request.headers}
        url, data = self._upstream + request.path, await request.read() or None
        if (seen := (url, data, *headers.values())) not in self._answers:
            async with self._session.request(request.method, url, data=data, headers=headers) as it:
                self._answers[seen] = await it.text(), it.status
        text, status = self._answers[seen]
        return web.json_response(text=text, status=status)
