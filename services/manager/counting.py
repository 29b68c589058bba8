"""Decides whether a vote counts."""

from dataclasses import dataclass

import structlog

from modelyard.schemas.arena import Vote
from modelyard.schemas.events import BattleVoted
from modelyard.services.manager.roster import Roster
from modelyard.state.votes import Votes

log = structlog.get_logger()

_AS_GIVEN = {"battle_id", "model_a", "model_b", "winner", "voter", "time"}


@dataclass(frozen=True)
class Counting:
    votes: Votes
    roster: Roster

    async def count(self, event: BattleVoted) -> None:
        """Store the vote, if it compares two submissions of one ranking group."""
        a, b = await self.roster.look_up(event.model_a), await self.roster.look_up(event.model_b)
        if a is None or b is None:
            reason = f"There is no submission {event.model_b if a else event.model_a}."
        elif event.model_a == event.model_b:
            reason = f"{event.model_a} is on both sides."
        elif a.ranking_group != b.ranking_group:
            reason = f"{event.model_a} and {event.model_b} are in different ranking groups."
        else:
            await self.votes.count(
                Vote(
                    **event.model_dump(include=_AS_GIVEN),
                    ranking_group=a.ranking_group,
                    generation_a=min(a.generation, event.generation_a or a.generation),
                    generation_b=min(b.generation, event.generation_b or b.generation),
                )
            )
            return
        log.warning("A vote does not count.", battle_id=event.battle_id, reason=reason)
