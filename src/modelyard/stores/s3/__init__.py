"""The artifact store of a cluster: a prefix per artifact, in an S3 bucket."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from pathlib import Path

from modelyard.stores import CHUNK_BYTES, Access
from modelyard.stores.s3.bucket import Bucket, MissingError, open_bucket
from modelyard.stores.s3.scratch import Scratch
from modelyard.stores.s3.transfers import Transfers
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

# Some servers, MinIO among them, list an unfinished upload only by its object's whole name.
# So an empty object stands for the upload while it lasts.
_UPLOADING = ".uploading-"


class S3Store:
    """Keeps the artifact `key` under `folder/key/`. The last slash keeps `m-v1` from `m-v10`."""

    def __init__(self, bucket: Bucket, folder: str, transfers: Transfers, scratch: Scratch) -> None:
        self._bucket = bucket
        self._root = f"{folder}/"
        self._transfers = transfers
        self._scratch = scratch

    def uri(self, key: str) -> str:
        return f"s3://{self._bucket.name}/{self._prefix(key)}"

    def scratch(self, key: str) -> Path:
        return self._scratch.folder(key)

    async def move_in(self, key: str, name: str, file: Path) -> None:
        path, marker = self._prefix(key) + name, self._prefix(key) + _UPLOADING + name
        await self._bucket.put(marker, b"")
        await self._bucket.abort_uploads(path, whole_name=True)  # those of a killed worker
        await self._transfers.upload(file, path)
        await self._bucket.remove(marker)
        await off_loop(file.unlink)

    async def write(self, key: str, name: str, data: bytes) -> None:
        await self._bucket.put(self._prefix(key) + name, data)

    async def read(self, key: str, name: str) -> bytes | None:
        with contextlib.suppress(MissingError):
            async with self._bucket.reading(self._prefix(key) + name) as body:
                return bytes(await body.read())
        return None

    async def stream(self, key: str, name: str, offset: int) -> AsyncGenerator[bytes]:
        span = {"Range": f"bytes={offset}-"} if offset else {}
        async with self._bucket.reading(self._prefix(key) + name, **span) as body:
            while chunk := await body.read(CHUNK_BYTES):
                yield chunk

    async def fetch(self, key: str, into: Path) -> Path:
        sizes = await self.files(key)
        await off_loop(partial(into.mkdir, parents=True, exist_ok=True))
        for name, size in sizes.items():
            await self._transfers.download(self._prefix(key) + name, size, into / name)
        return into

    async def files(self, key: str) -> dict[str, int]:
        sizes = await self._bucket.objects(self._prefix(key))
        return {n: size for n, size in sizes.items() if n[:1] not in ("", ".") and "/" not in n}

    async def remove(self, key: str, name: str) -> None:
        await self._bucket.remove(self._prefix(key) + name)

    async def keys(self) -> set[str]:
        uploads = (
            path.removeprefix(self._root) for path, _ in await self._bucket.uploads(self._root)
        )
        unfinished = {path.partition("/")[0] for path in uploads if "/" in path}
        return (await self._bucket.folders(self._root) | unfinished) - {""}

    async def exists(self, key: str) -> bool:
        prefix = self._prefix(key)
        return bool(await self._bucket.objects(prefix) or await self._bucket.uploads(prefix))

    async def delete(self, key: str) -> None:
        prefix = self._prefix(key)
        names = await self._bucket.objects(prefix)
        for name in names:
            if name.startswith(_UPLOADING):
                path = prefix + name.removeprefix(_UPLOADING)
                await self._bucket.abort_uploads(path, whole_name=True)
        await self._bucket.abort_uploads(prefix)
        # One request for each, which every server understands and which has its own result.
        await for_each(
            (prefix + name for name in names), self._bucket.remove, self._transfers.at_once
        )
        await off_loop(partial(self._scratch.remove, key))

    async def check(self, access: Access) -> None:
        key, name = f"check-{uuid.uuid4().hex}", "probe"
        path = self._prefix(key) + name
        if access == "write":
            await self.write(key, name, b"")
            await self.remove(key, name)
        await self._bucket.require(path)
        if access != "delete":
            await self.read(key, name)
        if access != "read":
            await self._bucket.uploads(path)
            await self._bucket.abort(path, upload_id=key)
            await self.remove(key, name)

    async def installations(self) -> set[str]:
        above, slash, _ = self._root.removesuffix("/").rpartition("/")
        return await self._bucket.folders(above + slash)

    async def keeps_versions(self) -> bool:
        return await self._bucket.is_versioned()

    def _prefix(self, key: str) -> str:
        return f"{self._root}{key}/"


@contextlib.asynccontextmanager
async def open_s3_store(
    bucket_name: str,
    folder: str,
    *,
    scratch: Path,
    endpoint: str | None,
    region: str | None,
    part_bytes: int,
    transfers: int,
) -> AsyncIterator[S3Store]:
    """Open the store, and clear from `scratch` what dead processes have left there."""
    with contextlib.closing(Scratch(scratch)) as own:
        await off_loop(own.sweep)
        async with open_bucket(bucket_name, endpoint, region, connections=transfers + 16) as bucket:
            yield S3Store(bucket, folder, Transfers(bucket, part_bytes, transfers), own)
