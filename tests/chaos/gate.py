"""A TCP relay on loopback, through which a real server can be made to seem down, slow or silent."""

import asyncio
import contextlib


class Gate:
    def __init__(self, port):
        self._target, self._delay, self._is_down = port, 0, False
        self._writers, self._relays = set(), set()
        self._one_fault, self._passable = asyncio.Lock(), asyncio.Event()
        self._passable.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self._cut_all()
        await asyncio.gather(*self._relays, return_exceptions=True)

    @contextlib.contextmanager
    def shut(self):
        self._is_down = True
        self._cut_all()
        try:
            yield
        finally:
            self._is_down = False

    @contextlib.contextmanager
    def silent(self):
        """Connections stay open, and what is sent meanwhile arrives afterwards."""
        self._passable.clear()
        try:
            yield
        finally:
            self._passable.set()

    async def down(self, rng):
        async with self._one_fault:
            with self.shut():
                await asyncio.sleep(rng.uniform(3, 7))
        return True

    async def slow(self, rng):
        async with self._one_fault:
            self._delay = rng.uniform(0.3, 1.5)
            await asyncio.sleep(rng.uniform(4, 8))
            self._delay = 0
        return True

    def _cut_all(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _relay(self, reader, writer):
        ends = {writer}
        self._relays.add(asyncio.current_task())
        try:
            with contextlib.suppress(OSError):
                answers, requests = await asyncio.open_connection("127.0.0.1", self._target)
                ends.add(requests)
                if not self._is_down and self._server.is_serving():
                    self._writers |= ends
                    await asyncio.gather(self._copy(reader, requests), self._copy(answers, writer))
        finally:
            self._relays.discard(asyncio.current_task())
            self._writers -= ends
            for end in ends:
                end.close()

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**18):
                if self._delay:
                    await asyncio.sleep(self._delay)
                await self._passable.wait()
                writer.write(data)
                await writer.drain()
        writer.close()
