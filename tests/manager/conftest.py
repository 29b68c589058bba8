"""Deployed models and votes on a real bus, with a manager that has no services to look after."""

import asyncio

import pytest

from modelyard.schemas.events import BattleVoted
from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.services.manager.repair import Repair
from modelyard.state.votes import Votes
from tests.arena.standing import vote
from tests.records import deployed


@pytest.fixture
async def arena(yard, monkeypatch):
    async def leave_them(_):
        """These records name no real service, so a repair would take them out of battle."""

    monkeypatch.setattr(Repair, "restore_lost_services", leave_them)
    return Arena(yard, await Votes.open(yard.state.link))


class Arena:
    def __init__(self, yard, votes):
        self.yard = yard
        self.votes = votes

    async def add(self, *models, **fields):
        for model in models:
            record = deployed(model, **fields) if isinstance(model, str) else model
            await self.yard.state.records.create(with_ledger(record, outbox=()))

    async def vote(self, a, b, winner="model_a", *, times=1, **fields):
        for _ in range(times):
            cast = vote(a, b, winner, **fields).model_dump(exclude_unset=True)
            await self.yard.state.records.publish(BattleVoted(**cast))

    async def counted(self, a, b, wins, losses):
        """Votes from before any manager now running."""
        winners = ["model_a"] * wins + ["model_b"] * losses
        await asyncio.gather(*(self.votes.count(vote(a, b, winner)) for winner in winners))

    async def with_battles(self, model, count):
        return await self.yard.until(model, lambda record: record.num_battles == count)

    async def inactive(self, model):
        return await self.yard.until(model, lambda record: record.status == "inactive")

    async def retired(self):
        return [e["submission_id"] for e in await self.yard.events("submission.deactivate")]
