"""Open battles, and the one vote that each takes: stored first, and then published."""

import secrets
from typing import Literal, Self

from pydantic import BaseModel

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.mirror import Mirror
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.arena import Winner
from modelyard.schemas.events import BattleVoted
from modelyard.schemas.ids import is_submission_id
from modelyard.state.records import Records

_OPEN_SECONDS = 86_400


class Battle(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    model_a: str
    model_b: str
    ranking_group: str
    voter: str
    vote: BattleVoted | None = None
    published: bool = False


class Battles:
    def __init__(self, link: Link, table: Table[Battle], records: Records) -> None:
        self.mirror = Mirror(link, "battles", Battle, self._note)
        self._table = table
        self._records = records
        self._unpublished: dict[str, Battle] = {}

    @classmethod
    async def open(cls, link: Link, records: Records) -> Self:
        return cls(link, await open_table(link, "battles", Battle, ttl=_OPEN_SECONDS), records)

    async def begin(self, battle: Battle) -> str:
        """Store a battle. Its id says nothing about it."""
        battle_id = secrets.token_hex(16)
        await self._table.create(battle_id, battle)
        return battle_id

    async def vote(self, battle_id: str, voter: str, winner: Winner) -> Battle:
        """Return once the vote is in the event stream. The same vote again changes nothing."""

        def voted(battle: Battle | None) -> Battle:
            if battle is None:
                raise _no_battle()
            if battle.voter != voter:
                raise PermanentError("forbidden", "Only who began a battle may vote on it.")
            if battle.vote is None:
                sides = battle.model_dump(include={"model_a", "model_b", "ranking_group", "voter"})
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
        await self._publish(battle_id, battle)
        return battle

    async def publish_stranded(self) -> None:
        """Publish the votes of a gateway that died before it could. `mirror` finds them."""
        for battle_id, battle in list(self._unpublished.items()):
            await self._publish(battle_id, battle)

    async def _publish(self, battle_id: str, battle: Battle) -> None:
        if battle.vote is not None and not battle.published:
            await self._records.publish(battle.vote)
            await self._table.change(
                battle_id, lambda _: battle.model_copy(update={"published": True})
            )

    def _note(self, battle_id: str, battle: Battle | None) -> None:
        if battle is not None and battle.vote is not None and not battle.published:
            self._unpublished[battle_id] = battle
        else:
            self._unpublished.pop(battle_id, None)


def _no_battle() -> PermanentError:
    return PermanentError("not_found", "There is no such battle. One stays open for a day.")
