"""The other installations whose leftovers the operator has handed to this one's deleter."""

import re
from typing import Literal, Self

from pydantic import BaseModel

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.tables import Table

_KEY = "all"


def is_installation_id(text: str) -> bool:
    return re.fullmatch(r"i[0-9a-f]{12}", text) is not None


class Adopted(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    installations: tuple[str, ...] = ()


class Adoptions:
    def __init__(self, table: Table[Adopted]) -> None:
        self._table = table

    @classmethod
    async def open(cls, link: Link) -> Self:
        return cls(await open_table(link, "adoptions", Adopted))

    async def pending(self) -> tuple[str, ...]:
        """Those of which something may still be left."""
        return (await self._table.get(_KEY) or Adopted()).installations

    async def add(self, installation: str) -> None:
        await self._table.change(
            _KEY, lambda now: Adopted(installations=(*_others(now, installation), installation))
        )

    async def note_cleared(self, installation: str) -> None:
        await self._table.change(
            _KEY, lambda now: Adopted(installations=_others(now, installation))
        )


def _others(adopted: Adopted | None, installation: str) -> tuple[str, ...]:
    return tuple(each for each in (adopted or Adopted()).installations if each != installation)
