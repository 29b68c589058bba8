"""Backups in S3, each as FOLDER/INSTALLATION/TIME.zip.

An installation has a folder of its own there. Otherwise an empty one, started by mistake in the
place of one that is lost, would crowd out the backups that matter.
"""

import contextlib
import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path

from modelyard.errors import PermanentError
from modelyard.settings import Settings
from modelyard.stores.s3.bucket import Bucket, open_bucket
from modelyard.stores.s3.transfers import Transfers

_URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]+)(?:/(.*))?")
_NAME = re.compile(r"(?:([^/]+)/)?\d{8}T\d{6}Z\.zip")


class Backups:
    def __init__(self, bucket: Bucket, path: str, transfers: Transfers) -> None:
        self._bucket = bucket
        self._path = path
        self._folder = f"{path}/" if path else ""
        self._transfers = transfers

    async def add(self, file: Path, installation: str, keep: int | None) -> str:
        """Returns its URL. Only once it is stored do those beyond the newest `keep` go."""
        folder = f"{self._folder}{installation}/"
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}.zip"
        await self._bucket.require(folder)
        await self._transfers.upload(file, folder + name)
        if keep:
            names = filter(_NAME.fullmatch, await self._bucket.objects(folder))
            for old in sorted(set(names) - {name}, reverse=True)[keep - 1 :]:
                await self._bucket.remove(folder + old)
        return self._url(folder + name)

    async def fetch(self, file: Path) -> str:
        """Download the backup that the URL names, or the newest under it. Returns its URL."""
        if (size := (await self._bucket.objects(self._path)).get("")) is not None:
            path = self._path
        else:
            path, size = await self._newest()
        await self._transfers.download(path, size, file)
        return self._url(path)

    async def _newest(self) -> tuple[str, int]:
        sizes = await self._bucket.objects(self._folder)
        newest = {it[1]: it[0] for it in map(_NAME.fullmatch, sorted(sizes)) if it}
        if len(newest) == 1:
            (name,) = newest.values()
            return self._folder + name, sizes[name]
        here = self._url(self._path)
        if not newest:
            raise PermanentError("bad_file", f"There is no backup at {here}. Check the URL.")
        choices = (f"{self._url(self._folder + n)} ({sizes[n]:,} bytes)" for n in newest.values())
        raise PermanentError(
            "bad_file",
            f"{here} has the backups of {len(newest)} installations. "
            f"Name one. The newest of each: {', '.join(choices)}.",
        )

    def _url(self, path: str) -> str:
        return f"s3://{self._bucket.name}/{path}"


@contextlib.asynccontextmanager
async def open_backups(url: str, settings: Settings) -> AsyncIterator[Backups]:
    if not (parts := _URL.fullmatch(url)):
        raise PermanentError("bad_file", f"{url} names no bucket. Give s3://BUCKET/FOLDER.")
    at_once = settings.s3_transfers
    async with open_bucket(
        parts[1], settings.s3_endpoint, settings.s3_region, connections=at_once
    ) as bucket:
        transfers = Transfers(bucket, settings.s3_part_bytes, at_once)
        yield Backups(bucket, (parts[2] or "").strip("/"), transfers)
