"""A TCP relay on loopback between a client and a gateway, which counts bytes and can be cut."""

import asyncio
import contextlib
import itertools
import math


class Wire:
    """Each connection goes to the next of `urls`, as through a load balancer."""

    def __init__(self, *urls):
        self._ports = itertools.cycle(int(url.rpartition(":")[2]) for url in urls)
        self._writers, self._relays = set(), set()
        self.sent = self.cuts = 0
        self.cut_at = math.inf
        """Every connection is cut once the clients have sent this many bytes."""
        self.stays_down = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0, limit=2**20)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def cut(self):
        self.cuts, self.cut_at = self.cuts + 1, math.inf
        for writer in self._writers:
            writer.transport.abort()

    async def _relay(self, reader, writer):
        ends = {writer}
        self._relays.add(asyncio.current_task())
        with contextlib.suppress(OSError):
            if not (self.cuts and self.stays_down):
                answers, requests = await asyncio.open_connection("127.0.0.1", next(self._ports))
                ends.add(requests)
                self._writers |= ends
                await asyncio.gather(
                    self._copy(reader, requests, 1), self._copy(answers, writer, 0)
                )
        self._relays.discard(asyncio.current_task())
        self._writers -= ends
        for end in ends:
            end.close()

    async def _copy(self, reader, writer, counts):
        with contextlib.suppress(OSError):
            while (data := await reader.read(2**20)) and not writer.is_closing():
                self.sent += counts * len(data)
                if self.sent >= self.cut_at:
                    self.cut()
                    break
                writer.write(data)
                await writer.drain()
        writer.close()
