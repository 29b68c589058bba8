"""Whose each upload is, which files it has, and which submissions use it.

All of one owner's uploads are one stored value, their shelf, so that one write settles the quota
however many gateways race. A file is shared only within a shelf. Its key in the store is random,
and is never given out again, so no deletion under way can touch a file that is sent anew.
"""

import hashlib
import secrets
from collections.abc import AsyncGenerator, Callable
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.keys import Key
from modelyard.schemas.record import Record
from modelyard.schemas.stages import now
from modelyard.schemas.upload import Offer

KEY_PREFIX = "upload-"
MOST_SHELVED_FILES = 2000  # which leaves room for their users in one NATS message
ABANDONED_AFTER = timedelta(days=1)

_YIELDS_AFTER = timedelta(minutes=15)
_TOUCH_EVERY = timedelta(minutes=1)
_HALF = 16


class ShelvedFile(BaseModel, frozen=True):
    size: int
    content_id: str
    key: str


class Upload(BaseModel, frozen=True):
    files: dict[str, ShelvedFile]
    touched: datetime
    """When it was last offered, or about when its latest piece came."""
    users: dict[str, int] = {}
    """The latest generation of each submission that uses it."""


class Shelf(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    uploads: dict[str, Upload] = {}

    @property
    def files(self) -> dict[str, ShelvedFile]:
        """By content, so that each counts once."""
        return {f.content_id: f for upload in self.uploads.values() for f in upload.files.values()}

    def with_upload(self, upload_id: str, upload: Upload | None) -> "Shelf":
        others = {other: each for other, each in self.uploads.items() if other != upload_id}
        return Shelf(uploads=others | ({upload_id: upload} if upload else {}))

    def without_unused(self, silence: timedelta) -> "Shelf":
        since = now() - silence
        return Shelf(
            uploads={i: u for i, u in self.uploads.items() if u.users or u.touched > since}
        )

    def excess(self, most_bytes: int | None) -> str | None:
        size = sum(file.size for file in self.files.values())
        if most_bytes is not None and size > most_bytes:
            return f"{size:,} bytes, and the quota is {most_bytes:,}"
        count = sum(len(upload.files) for upload in self.uploads.values())
        if count > MOST_SHELVED_FILES:
            return f"{count:,} files, and the limit is {MOST_SHELVED_FILES:,}"
        return None


def shelf_of_owner(key: Key) -> str:
    return hashlib.sha256(f"{key.role} {key.name}".encode()).hexdigest()[:_HALF]


def shelf_of_upload(upload_id: str) -> str:
    return upload_id[_HALF:]


def shelf_of_stored(key: str) -> str:
    return key.removeprefix(KEY_PREFIX).partition("-")[0]


def gone(name: str) -> PermanentError:
    return PermanentError(
        "upload_gone",
        f"The files of {name} are not here: an upload is removed with its last submission, or "
        "after a day without one. Submit the folder again.",
    )


class Uploads:
    def __init__(self, table: Table[Shelf]) -> None:
        self._table = table

    async def shelf(self, shelf_id: str) -> Shelf:
        """Empty also for a name that is no shelf's, such as that of a stray folder in the store."""
        is_name = shelf_id.isascii() and shelf_id.isalnum()
        return (await self._table.get(shelf_id) if is_name else None) or Shelf()

    def shelves(self) -> AsyncGenerator[tuple[str, Shelf]]:
        return self._table.entries()

    async def get(self, upload_id: str) -> Upload | None:
        return (await self.shelf(shelf_of_upload(upload_id))).uploads.get(upload_id)

    async def begin(self, owner: Key, offer: Offer, most_bytes: int | None) -> tuple[str, Upload]:
        """Make room for these files. The same offer again gives the same upload."""
        shelf_id = shelf_of_owner(owner)
        contents = sorted((name, file.content_id) for name, file in offer.files.items())
        upload_id = hashlib.sha256(repr((shelf_id, contents)).encode()).hexdigest()[:_HALF]
        upload_id += shelf_id

        def begun(shelf: Shelf | None) -> Shelf:
            shelf = shelf or Shelf()
            if known := shelf.uploads.get(upload_id):
                return shelf.with_upload(upload_id, known.model_copy(update={"touched": now()}))
            held, files = shelf.files, {}
            for name, file in offer.files.items():
                key = f"{KEY_PREFIX}{shelf_id}-{secrets.token_hex(8)}"
                new = ShelvedFile(size=file.size, content_id=file.content_id, key=key)
                files[name] = held.setdefault(file.content_id, new)
            shelf = shelf.with_upload(upload_id, Upload(files=files, touched=now()))
            if shelf.excess(most_bytes):
                shelf = shelf.without_unused(_YIELDS_AFTER)
            if excess := shelf.excess(most_bytes):
                raise PermanentError(
                    "quota_reached",
                    f"With this folder the uploads of {owner.name} would have {excess}. Tear down "
                    "an uploaded submission, be it failed or inactive, or ask for a higher quota. "
                    f"An unfinished upload gives way after {_YIELDS_AFTER.seconds // 60} minutes.",
                )
            return shelf

        return upload_id, (await self._table.change(shelf_id, begun)).uploads[upload_id]

    async def touch(self, upload_id: str, seen: Upload) -> None:
        if now() - seen.touched > _TOUCH_EVERY:
            await self._edit(upload_id, lambda upload: upload.model_copy(update={"touched": now()}))

    async def join(self, record: Record) -> Upload | None:
        """Become a user of the submission's upload. None if it has none, or that is gone."""

        def joined(upload: Upload) -> Upload:
            latest = max(record.generation, upload.users.get(record.submission_id, 0))
            return upload.model_copy(
                update={"users": upload.users | {record.submission_id: latest}}
            )

        upload_id = record.submission.upload_id
        return await self._edit(upload_id, joined) if upload_id else None

    async def leave(self, upload_id: str, record: Record) -> None:
        """Stop being a user, unless a later generation is one. The last takes the upload along."""

        def left(upload: Upload) -> Upload | None:
            if upload.users.get(record.submission_id, record.generation + 1) > record.generation:
                return upload
            users = {user: at for user, at in upload.users.items() if user != record.submission_id}
            return upload.model_copy(update={"users": users}) if users else None

        await self._edit(upload_id, left)

    async def drop_abandoned(self, shelf_id: str) -> None:
        await self._table.change(
            shelf_id, lambda shelf: (shelf or Shelf()).without_unused(ABANDONED_AFTER)
        )

    async def _edit(self, upload_id: str, edit: Callable[[Upload], Upload | None]) -> Upload | None:
        def edited(shelf: Shelf | None) -> Shelf:
            shelf = shelf or Shelf()
            upload = shelf.uploads.get(upload_id)
            return shelf.with_upload(upload_id, upload and edit(upload))

        return (await self._table.change(shelf_of_upload(upload_id), edited)).uploads.get(upload_id)
