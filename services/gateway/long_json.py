"""A JSON object with a member for every submission, which may be too long to hold in memory."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

LongJson = bytes | BinaryIO
"""A file is at its start, and the response that sends it closes it."""

_MOST_IN_MEMORY = 512 * 1024


def long_json(members: Iterable[tuple[str, bytes]]) -> LongJson:
    """From submission ids, which need no escaping, and their values as JSON."""
    pieces, beginning = _pieces(members), bytearray()
    for piece in pieces:
        beginning += piece
        if len(beginning) > _MOST_IN_MEMORY:
            break
    else:
        return bytes(beginning)
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile())
        file.write(beginning)
        file.writelines(pieces)
        file.seek(0)
        on_error.pop_all()
    return file


def _pieces(members: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    yield b"{"
    for number, (submission_id, value) in enumerate(members):
        yield b'%s"%s":%s' % (b"," if number else b"", submission_id.encode(), value)
    yield b"}"
