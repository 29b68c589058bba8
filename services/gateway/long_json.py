"""A JSON object with a member for every submission, which may be too long to hold in memory."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from typing import IO

from aiohttp import web

from modelyard.system.threads import off_loop

_MOST_IN_MEMORY = 256 * 1024


class LongJson:
    """Written once, off the loop, and sent to any number of callers at their own pace."""

    def __init__(self, members: Iterable[tuple[str, bytes]]) -> None:
        """From submission ids, which need no escaping, and their values as JSON."""
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115 - see below
        weakref.finalize(self, _discard, self._file)  # once the last response has let go
        for piece in _pieces(members):
            self._file.write(piece)
        self._file.flush()
        self._size = self._file.tell()
        self._file.seek(0)
        self._whole = self._file.read() if self._size <= _MOST_IN_MEMORY else None

    def response(self) -> web.Response:
        body, headers = self._whole or self._chunks(), {"Content-Length": str(self._size)}
        return web.Response(body=body, headers=headers, content_type="application/json")

    async def _chunks(self) -> AsyncIterator[bytes]:
        for start in range(0, self._size, _MOST_IN_MEMORY):
            yield await off_loop(partial(os.pread, self._file.fileno(), _MOST_IN_MEMORY, start))


def _pieces(members: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    yield b"{"
    for number, (submission_id, value) in enumerate(members):
        yield b'%s"%s":%s' % (b"," if number else b"", submission_id.encode(), value)
    yield b"}"


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing flushes, which fails again on a full disk
        file.close()
