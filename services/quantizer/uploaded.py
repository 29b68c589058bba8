"""The source that is an upload, read from the store a piece at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import TEMPLATE_FOLDER, UPLOADED_TEMPLATES
from modelyard.schemas.record import Record
from modelyard.schemas.upload import PIECE_BYTES, piece_count
from modelyard.services.quantizer.sources import Source, SourceFile, write_at
from modelyard.state.uploads import Uploads, gone
from modelyard.stores import ArtifactStore
from modelyard.stores.pieces import Pieces
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

_AT_ONCE = 8


@dataclass
class _Reader:
    """Bounds what all of an upload's files hold in memory."""

    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_AT_ONCE))
    latest: dict[str, bytes] = field(default_factory=dict)
    """By hash. A header is read in several small stretches."""


@dataclass(eq=False, kw_only=True)
class UploadedFile(SourceFile):
    pieces: Pieces
    hashes: list[str]
    identity: str
    reader: _Reader

    async def read(self, offset: int, size: int) -> bytes:
        span = range(offset, min(offset + size, self.size))
        return b"".join([part async for part in self._parts(span)])

    async def content_id(self) -> str:
        return f"sha256:{self.identity}"

    async def download(self, span: range, into: Path, advance: Callable[[int], None]) -> None:
        with await off_loop(partial(into.open, "wb")) as file:

            async def copy(number: int) -> None:
                start, part = await self._part(number, span)
                await off_loop(lambda: write_at(file.fileno(), part, start - span.start))
                advance(len(part))

            await for_each(_numbers(span), copy, _AT_ONCE)

    async def _parts(self, span: range) -> AsyncIterator[bytes]:
        for number in _numbers(span):
            yield (await self._part(number, span))[1]

    async def _part(self, number: int, span: range) -> tuple[int, bytes]:
        """What the piece holds of the span, and where in the file that starts."""
        hashed, latest = self.hashes[number], self.reader.latest
        async with self.reader.room:
            data = latest.pop(hashed, None) or await self.pieces.read(number, hashed)
        if data is None:
            raise _incomplete(self.name)
        latest[hashed] = data
        if len(latest) > _AT_ONCE:
            del latest[next(iter(latest))]
        origin = number * PIECE_BYTES
        start = max(span.start, origin)
        return start, data[start - origin : span.stop - origin]


async def open_upload(record: Record, uploads: Uploads, store: ArtifactStore) -> Source:
    upload = await uploads.join(record)
    if upload is None:
        raise gone(record.model_repo)
    files: dict[str, SourceFile] = {}
    reader = _Reader()
    for sent, file in upload.files.items():
        name = sent.replace(UPLOADED_TEMPLATES, TEMPLATE_FOLDER, 1)
        pieces = Pieces(store, file.key, file.size)
        hashes = await pieces.hashes()
        # Or knowing its hashes would be enough to be given another's artifact.
        if hashes is None or await pieces.missing():
            raise _incomplete(name)
        files[name] = UploadedFile(
            name,
            file.size,
            None,
            pieces=pieces,
            hashes=hashes,
            identity=file.content_id,
            reader=reader,
        )
    return Source(record.model_repo, record.submission.upload_id, files)


def _numbers(span: range) -> range:
    return range(span.start // PIECE_BYTES, piece_count(span.stop)) if span else range(0)


def _incomplete(name: str) -> PermanentError:
    return PermanentError(
        "upload_incomplete",
        f"A piece of the uploaded {name} is missing or damaged. Submit the folder again, which "
        "sends only that.",
    )
