"""People's votes with their text, which are kept to train on until the operator deletes them."""

from collections.abc import AsyncGenerator
from typing import Self

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.tables import Table
from modelyard.schemas.arena import Preference


class Preferences:
    def __init__(self, table: Table[Preference]) -> None:
        self._table = table

    @classmethod
    async def open(cls, link: Link) -> Self:
        return cls(await open_table(link, "preferences", Preference))

    async def keep(self, key: str, preference: Preference) -> None:
        """Store it, unless the key has one. A key is letters, digits, `-`, `_` and `.`.

        Only for a voter who was told, under `keep_battle_text`, and for text that `can_be_kept`.
        """
        await self._table.create(key, preference)

    def read(self) -> AsyncGenerator[tuple[str, Preference]]:
        """Each with its key, the oldest first."""
        return self._table.entries()

    async def forget(self, voter: str | None) -> int:
        """Delete one voter's, or with None everyone's. Returns how many."""
        keys = [key async for key, each in self.read() if voter in (None, each.voter)]
        for key in keys:
            await self._table.delete(key)
        return len(keys)
