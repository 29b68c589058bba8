"""Moves large files to and from a bucket: in parts, side by side, and in bounded memory."""

import asyncio
import contextlib
import uuid
from functools import partial
from pathlib import Path

from modelyard.errors import ModelyardError
from modelyard.stores.s3.bucket import Bucket, content_md5
from modelyard.system.files import sync
from modelyard.system.tasks import for_each, uninterrupted
from modelyard.system.threads import off_loop

_MOST_PARTS = 10_000


class Transfers:
    """However many files are on their way, at most `at_once` parts are in memory."""

    def __init__(self, bucket: Bucket, part_bytes: int, at_once: int) -> None:
        self.at_once = at_once
        self._bucket = bucket
        self._part_bytes = part_bytes
        self._room = asyncio.Semaphore(at_once)

    async def upload(self, file: Path, path: str) -> None:
        size = (await off_loop(file.stat)).st_size
        if size <= self._part_bytes:
            async with self._room:
                await self._bucket.put(path, await off_loop(file.read_bytes))
            return
        try:
            await self._upload_in_parts(file, size, path)
        except BaseException:
            # By name, since the id may never have arrived. The deleter has the last word.
            with contextlib.suppress(ModelyardError):
                await uninterrupted(self._bucket.abort_uploads(path, whole_name=True))
            raise

    async def download(self, path: str, size: int, file: Path) -> None:
        """Fetch an object, unless an earlier call has. The file appears whole or not at all."""
        if await off_loop(lambda: file.is_file() and file.stat().st_size == size):
            return
        unfinished = file.with_name(f".partial-{uuid.uuid4().hex}")

        async def fetch(start: int) -> None:
            span = f"bytes={start}-{min(start + self._part_bytes, size) - 1}"
            async with self._room, self._bucket.reading(path, Range=span) as body:
                await off_loop(partial(_write_at, unfinished, start, await body.read()))

        try:
            await off_loop(unfinished.touch)
            await for_each(range(0, size, self._part_bytes), fetch, self.at_once)
            await off_loop(partial(sync, unfinished))
            await off_loop(partial(unfinished.replace, file))
        finally:
            await off_loop(partial(unfinished.unlink, missing_ok=True))

    async def _upload_in_parts(self, file: Path, size: int, path: str) -> None:
        length = max(self._part_bytes, -(-size // _MOST_PARTS))
        begun = await uninterrupted(self._bucket.call("create_multipart_upload", Key=path))
        call = partial(self._bucket.call, Key=path, UploadId=begun["UploadId"])
        tags: dict[int, str] = {}

        async def send(start: int) -> None:
            number = start // length + 1
            async with self._room:
                data, checksum = await off_loop(partial(_read_at, file, start, length))
                sent = await call("upload_part", PartNumber=number, Body=data, ContentMD5=checksum)
            tags[number] = sent["ETag"]

        await for_each(range(0, size, length), send, self.at_once)
        parts = [{"PartNumber": number, "ETag": tags[number]} for number in sorted(tags)]
        await uninterrupted(call("complete_multipart_upload", MultipartUpload={"Parts": parts}))


def _read_at(file: Path, start: int, length: int) -> tuple[bytes, str]:
    with file.open("rb") as source:
        source.seek(start)
        data = source.read(length)
    return data, content_md5(data)


def _write_at(file: Path, start: int, data: bytes) -> None:
    with file.open("r+b") as target:
        target.seek(start)
        target.write(data)
