"""A searchable copy of what the gateway follows, which does not grow in memory.

It is a temporary SQLite database: a cache of fixed size, and past that a file with no name, which
goes with the process. JetStream holds the truth, and each start fills the index afresh.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from typing import TypeVar

import structlog

from modelyard.errors import BlockedError
from modelyard.system.threads import off_loop

T = TypeVar("T")

Columns = Mapping[str, str | bytes | float | None]

log = structlog.get_logger()

_CACHE_KIB = 2048
_BATCH = 256
_DISK_TROUBLE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


class Index:
    """One thread at a time uses the database, so changes wait in memory for their turn."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self.define(f"PRAGMA cache_size = -{_CACHE_KIB}; PRAGMA journal_mode = MEMORY")
        self.changes = 0
        """How many rows have been put."""
        self._turn = asyncio.Lock()
        self._unwritten: dict[tuple[str, str], Columns | None] = {}
        self._write_at = _BATCH

    async def aclose(self) -> None:
        async with self._turn:
            self._database.close()

    def define(self, script: str) -> None:
        """Create tables, before anything is put or read. Each has the primary key `key`."""
        self._database.executescript(script)

    def put(self, table: str, key: str, columns: Columns | None) -> None:
        """Replace a row. None deletes it."""
        self._unwritten[table, key] = columns
        self.changes += 1

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """Run `query` off the loop, on all that has been put. Nothing changes while it runs."""
        async with self._turn:
            try:
                await self._write()
                return await off_loop(lambda: query(self._database))
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in _DISK_TROUBLE:
                    raise
                raise _no_room(str(error)) from error
            except OSError as error:
                raise _no_room(error.strerror) from error

    async def write_if_due(self) -> None:
        """Write what waits, if that is much. It waits for no query, and outlasts a full disk."""
        if len(self._unwritten) >= self._write_at and not self._turn.locked():
            try:
                await self.read(lambda _: None)
            except BlockedError as error:
                log.warning(
                    "Lists, the leaderboard and thumbs are unavailable.", reason=error.message
                )
                self._write_at = 2 * len(self._unwritten)

    async def _write(self) -> None:
        if not self._unwritten:
            return
        changes, self._unwritten = self._unwritten, {}
        try:
            await off_loop(lambda: _apply(self._database, changes))
        except BaseException:  # a cancellation too, which hides whether the write succeeded
            self._unwritten = changes | self._unwritten
            raise
        self._write_at = _BATCH


def _apply(database: sqlite3.Connection, changes: Mapping[tuple[str, str], Columns | None]) -> None:
    with database:
        for (table, key), columns in changes.items():
            if columns is None:
                database.execute(f"DELETE FROM {table} WHERE key = ?", [key])
            else:
                names, marks = ", ".join(columns), ", ?" * len(columns)
                replace = f"REPLACE INTO {table} (key, {names}) VALUES (?{marks})"
                database.execute(replace, [key, *columns.values()])


def _no_room(cause: str | None) -> BlockedError:
    return BlockedError(
        "no_temporary_space",
        f"The gateway cannot write a temporary file: {cause}. The operator must make room in "
        "TMPDIR or, if that is unset, in /var/tmp and /tmp.",
    )
