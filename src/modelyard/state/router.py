"""Where the gateway answers for records' endpoints, as it has last announced."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table

_KEY = "current"


class RouterUrl(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    url: str


@dataclass(frozen=True)
class Router:
    """Without one, an endpoint leads straight to its server, which can then not share or sleep."""

    table: Table[RouterUrl]
    configured: str | None

    async def url(self) -> str | None:
        if self.configured:
            return self.configured.rstrip("/")
        announced = await self.table.get(_KEY)
        return announced.url if announced else None

    async def announce(self, url: str) -> None:
        await self.table.change(_KEY, lambda _: RouterUrl(url=url.rstrip("/")))
