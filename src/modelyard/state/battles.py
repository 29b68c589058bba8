"""Open battles, and the one vote that each takes: stored first, then published and kept."""

import secrets
from operator import not_
from typing import Literal, Self

from pydantic import BaseModel, Field

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.mirror import Mirror
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.arena import BattleText, Preference, Winner
from modelyard.schemas.events import BattleVoted
from modelyard.schemas.ids import is_submission_id
from modelyard.state.preferences import Preferences
from modelyard.state.records import Records

_OPEN_SECONDS = 86_400
_SIDES = {"model_a", "model_b", "generation_a", "generation_b", "ranking_group", "voter"}


class Battle(BaseModel, frozen=True):
    format_version: Literal[1, 2] = 1
    """2 is a battle that is not rated: a release that knows only 1 would count its vote."""
    model_a: str
    model_b: str
    ranking_group: str
    voter: str
    generation_a: int | None = Field(default=None, exclude_if=not_)
    generation_b: int | None = Field(default=None, exclude_if=not_)
    vote: BattleVoted | None = None
    published: bool = False
    text: BattleText | None = None
    """Only if the voter was told. It moves to the preferences, or else expires with the battle."""

    @property
    def is_rated(self) -> bool:
        return self.format_version == 1

    @property
    def is_unsettled(self) -> bool:
        return self.vote is not None and (not self.published or self.text is not None)


class Battles:
    def __init__(
        self, link: Link, table: Table[Battle], records: Records, preferences: Preferences
    ) -> None:
        self.mirror = Mirror(link, "battles", Battle, self._note)
        self._table = table
        self._records = records
        self._preferences = preferences
        self._unsettled: dict[str, Battle] = {}

    @classmethod
    async def open(cls, link: Link, records: Records) -> Self:
        table = await open_table(link, "battles", Battle, ttl=_OPEN_SECONDS)
        return cls(link, table, records, await Preferences.open(link))

    async def begin(self, battle: Battle) -> str:
        """Store a battle. Its id says nothing about it."""
        battle_id = secrets.token_hex(16)
        await self._table.create(battle_id, battle)
        return battle_id

    async def vote(self, battle_id: str, voter: str, winner: Winner) -> Battle:
        """Return once the vote is published and kept. The same vote again changes nothing."""

        def voted(battle: Battle | None) -> Battle:
            if battle is None:
                raise _no_battle()
            if battle.voter != voter:
                raise PermanentError("forbidden", "Only who began a battle may vote on it.")
            if battle.vote is None:
                sides = battle.model_dump(include=_SIDES)
                vote = BattleVoted(
                    event_id=f"vote.{battle_id}", battle_id=battle_id, winner=winner, **sides
                )
                return battle.model_copy(update={"vote": vote})
            if battle.vote.winner != winner:
                message = f"This battle already has its one vote: {battle.vote.winner}."
                raise PermanentError("already_voted", message)
            return battle

        if not is_submission_id(battle_id):
            raise _no_battle()
        battle = await self._table.change(battle_id, voted)
        await self._settle(battle_id, battle)
        return battle

    async def publish_stranded(self) -> None:
        """Settle the votes of a gateway that died before it could. `mirror` finds them."""
        for battle_id, battle in list(self._unsettled.items()):
            await self._settle(battle_id, battle)

    async def _settle(self, battle_id: str, battle: Battle) -> None:
        if battle.vote is None or not battle.is_unsettled:
            return
        if battle.is_rated and not battle.published:
            await self._records.publish(battle.vote)
        if battle.text is not None:
            vote = battle.vote.model_dump(include={"winner", "model_a", "model_b", "voter", "time"})
            await self._preferences.keep(battle_id, Preference(**dict(battle.text), **vote))
        settled = battle.model_copy(update={"published": True, "text": None})
        await self._table.change(battle_id, lambda _: settled)

    def _note(self, battle_id: str, battle: Battle | None) -> None:
        if battle is not None and battle.is_unsettled:
            self._unsettled[battle_id] = battle
        else:
            self._unsettled.pop(battle_id, None)


def _no_battle() -> PermanentError:
    return PermanentError("not_found", "There is no such battle. One stays open for a day.")
