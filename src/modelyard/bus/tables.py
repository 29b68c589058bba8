"""Key-value buckets of pydantic models, changed only by compare-and-swap."""

import contextlib
import logging
import re
from collections.abc import AsyncGenerator, Callable, Collection
from functools import partial
from typing import Generic, TypeVar

from nats.js.errors import BadRequestError, InvalidKeyError
from pydantic import BaseModel, ValidationError

from modelyard.bus.link import Link
from modelyard.bus.streams import Stream, check_size
from modelyard.errors import BlockedError
from modelyard.schemas.unknown import rewritten

M = TypeVar("M", bound=BaseModel)

_WRONG_LAST_SEQUENCE = (10071, 10164)
_KEY = re.compile(r"(?!\.)[-/_=.a-zA-Z0-9]+(?<!\.)")


def parse_or_pass(model: type[M], table: str, key: str, body: bytes) -> M | None:
    """None for a deletion, and for an entry in a later format, which must not stop a reader."""
    try:
        return model.model_validate_json(body, extra="ignore") if body else None
    except ValidationError:
        logging.getLogger(__name__).warning("%s in %s has an unknown format. Upgrade.", key, table)
        return None


class Table(Generic[M]):
    """A change keeps the fields that `model` lacks. See `rewritten` for those that are `edited`."""

    def __init__(self, link: Link, name: str, model: type[M], edited: Collection[str] = ()) -> None:
        self.stream = Stream(link, f"KV_{name}")
        self._edited = edited
        self._link = link
        self._name = name
        self._model = model

    async def get(self, key: str) -> M | None:
        return (await self._read(key))[0]

    async def get_or_pass(self, key: str) -> M | None:
        """As `get`, but an entry in a later format is passed over with a warning."""
        return parse_or_pass(self._model, self._name, key, (await self._stored(key))[1])

    async def create(self, key: str, value: M) -> M:
        """Store `value` unless the key has one. Returns whichever is stored."""
        return await self.change(key, lambda current: current or value)

    async def change(self, key: str, edit: Callable[[M | None], M]) -> M:
        """Replace the value with `edit(value)`, again on a fresh read if another write came first.

        `edit` may raise to leave the value alone.
        """
        attempted: M | None = None
        while True:
            current, revision, stored = await self._read(key)
            if current is not None and current == attempted:
                return current  # the write arrived, and only its answer was lost
            attempted = edit(current)
            if attempted == current:
                return attempted
            if await self._swap(key, rewritten(stored, current, attempted, self._edited), revision):
                return attempted

    async def delete(self, key: str, only_if: Callable[[M], bool] = lambda _: True) -> None:
        while True:
            current, revision, _ = await self._read(key)
            if current is None or not only_if(current):
                return
            await self._write(key, b"", revision, {"KV-Operation": "DEL"})

    async def entries(
        self, keys: str = ">", *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[tuple[str, M]]:
        """Each matching key with its value and, to `follow`, again whenever that changes."""
        prefix = f"$KV.{self._name}."
        changes = self.stream.read(prefix + keys, after=after, follow=follow)
        async with contextlib.aclosing(changes):
            async for message in changes:
                key = message.subject.removeprefix(prefix)
                if value := parse_or_pass(self._model, self._name, key, message.data):
                    yield key, value

    async def _read(self, key: str) -> tuple[M | None, int, bytes]:
        revision, stored = await self._stored(key)
        return self._parse(key, stored) if stored else None, revision, stored

    async def _stored(self, key: str) -> tuple[int, bytes]:
        if not _KEY.fullmatch(key):
            raise InvalidKeyError(key)
        entry = await self.stream.message(last_by_subj=f"$KV.{self._name}.{key}")
        return (entry.seq or 0, entry.data or b"") if entry else (0, b"")

    async def _swap(self, key: str, body: bytes, revision: int) -> bool:
        check_size(self._link, f"{key} in the bucket {self._name}", body)
        return await self._write(key, body, revision, {})

    async def _write(self, key: str, body: bytes, revision: int, headers: dict[str, str]) -> bool:
        headers = headers | {"Nats-Expected-Last-Subject-Sequence": str(revision)}
        subject, publish = f"$KV.{self._name}.{key}", self._link.jetstream.publish
        try:
            await self.stream.writing(partial(publish, subject, body, headers=headers))
        except BadRequestError as error:
            if error.err_code not in _WRONG_LAST_SEQUENCE:
                raise
            return False
        return True

    def _parse(self, key: str, body: bytes) -> M:
        try:
            return self._model.model_validate_json(body, extra="ignore")
        except ValidationError as error:
            raise BlockedError(
                "unknown_format",
                f"{key} in the bucket {self._name} has a format that this version of modelyard "
                "does not know. If a newer version wrote it, upgrade.",
            ) from error
