"""What comparisons have measured on one set of data, kept so that nothing is paid for twice."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

from pydantic import BaseModel
from pydantic_core import to_json

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.comparison import Written
from modelyard.schemas.examples import Example
from modelyard.system.tasks import for_each

M = TypeVar("M", bound=BaseModel)

KEPT_DAYS = 90
_AT_ONCE = 16


def digest(*parts: object) -> str:
    return hashlib.sha256(to_json(parts)).hexdigest()[:24]


class _Kept(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    example: Example
    used_by: str
    """Each comparison writes it again, which puts off its expiry."""


class Losses(BaseModel, frozen=True):
    """For each example, over its assistant's turns."""

    format_version: Literal[1] = 1
    sums: list[float]
    """In nats."""
    tokens: list[int]
    """0 where there is nothing to score."""
    left_out: dict[int, str] = {}
    """Why, for each example that could not be scored."""
    context: int = 0
    """The most tokens that the model took then."""


class Ruling(BaseModel, frozen=True):
    """One answer of a judge: the first reply's share of the win, or a lone reply's reward."""

    format_version: Literal[1] = 1
    value: float | None
    """None if the judge gave none."""
    asked_by: str
    """The comparison that paid for it."""


@dataclass(frozen=True)
class Findings:
    """A `setup` is a digest of all that a candidate's losses, or its replies, depend on."""

    _examples: Table[_Kept]
    _losses: Table[Losses]
    _replies: Table[Written]
    _rulings: Table[Ruling]
    _data_id: str = ""

    @classmethod
    async def open(cls, link: Link) -> Self:
        async def table(model: type[M]) -> Table[M]:
            return await open_table(link, "findings", model, ttl=KEPT_DAYS * 86_400)

        return cls(
            await table(_Kept),
            await table(Losses),
            await table(Written),
            await table(Ruling),
        )

    def on(self, data_id: str) -> Self:
        return replace(self, _data_id=data_id)

    async def keep_examples(self, examples: Sequence[Example], used_by: str) -> None:
        async def keep(number: int) -> None:
            kept = _Kept(example=examples[number], used_by=used_by)
            await self._keep(self._examples, f"example.{number}", kept)

        await for_each(range(len(examples)), keep, _AT_ONCE)

    async def examples(self, count: int) -> list[Example]:
        found = await self._under(self._examples, "example")
        if len(found) < count:
            raise _expired()
        return [found[str(number)].example for number in range(count)]

    async def example(self, number: int) -> Example:
        return (await self._one(self._examples, f"example.{number}")).example

    async def keep_losses(self, setup: str, losses: Losses) -> None:
        await self._keep(self._losses, f"loss.{setup}", losses)

    async def losses(self, setup: str) -> Losses | None:
        return await self._losses.get(f"{self._data_id}.loss.{setup}")

    async def keep_reply(self, setup: str, number: int, reply: Written) -> None:
        await self._keep(self._replies, f"reply.{setup}.{number}", reply)

    async def reply(self, setup: str, number: int) -> Written:
        return await self._one(self._replies, f"reply.{setup}.{number}")

    async def replies(self, setup: str) -> dict[int, Written]:
        found = await self._under(self._replies, f"reply.{setup}")
        return {int(number): reply for number, reply in found.items()}

    async def keep_ruling(self, judge: str, question: str, ruling: Ruling) -> None:
        await self._keep(self._rulings, f"ruling.{judge}.{question}", ruling)

    async def rulings(self, judge: str) -> dict[str, Ruling]:
        """By `question_of`."""
        return await self._under(self._rulings, f"ruling.{judge}")

    async def _keep(self, table: Table[M], key: str, value: M) -> None:
        await table.change(f"{self._data_id}.{key}", lambda _: value)

    async def _one(self, table: Table[M], key: str) -> M:
        if (found := await table.get(f"{self._data_id}.{key}")) is None:
            raise _expired()
        return found

    async def _under(self, table: Table[M], folder: str) -> dict[str, M]:
        prefix = f"{self._data_id}.{folder}."
        return {key.removeprefix(prefix): it async for key, it in table.entries(f"{prefix}>")}


def question_of(number: int, *replies: str) -> str:
    """A judge sees only texts, so its answer holds for whichever candidates wrote them."""
    return ".".join([str(number), *map(digest, replies)])


def _expired() -> PermanentError:
    kept = f"A comparison's data and replies are kept for {KEPT_DAYS} days."
    return PermanentError("expired", f"{kept} Compare again.")
