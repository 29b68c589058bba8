"""A rating stays with the weights and settings that earned it."""

import pytest

from modelyard.arena.tally import Tally
from modelyard.schemas import events
from modelyard.schemas.lifecycle.edits import with_fields, with_ledger
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.gateway.vote_export import exported_votes
from tests.arena.standing import rating, vote
from tests.records import ARTIFACT, after, checked, deployed, quantized, ready

OTHER_WEIGHTS = {"artifact": ARTIFACT.model_copy(update={"digest": "other"})}
OTHER_SETTINGS = {"generation_params": GenerationParams(top_k=3)}


def redeploy(generation, **fields):
    return (
        events.SubmissionDeactivate(sequence=10 * generation),
        events.SubmissionRedeploy(sequence=10 * generation + 1),
        quantized(generation, **fields),
        ready(generation),
        checked(generation),
    )


@pytest.mark.parametrize(
    ("fields", "name"), [({}, "a"), (OTHER_WEIGHTS, "a@2"), (OTHER_SETTINGS, "a@2")]
)
def test_a_redeploy_keeps_its_rating_only_with_its_weights_and_settings(fields, name):
    record = after(with_fields(deployed("a"), rating=rating(1100, 9)), *redeploy(2, **fields))
    assert (record.rated_as, record.rating is not None) == (name, name == "a")
    assert after(record, *redeploy(3, **fields)).rated_as == name


async def test_votes_stay_with_their_weights_however_late_and_come_back_with_them(yard, arena):
    async def redeployed(generation, **fields):
        for change in redeploy(generation, **fields):
            await yard.state.records.commit("a", change)

    await arena.add("a", "b")
    await yard.start("manager", anchor_model="a", anchor_rating=1234)
    await arena.vote("a", "b", times=3)
    await arena.with_battles("a", 3)
    await redeployed(2, **OTHER_WEIGHTS)
    await arena.vote("a", "b", generation_a=1)
    await arena.vote("a", "b", "model_b", generation_a=2)
    await arena.with_battles("b", 5)
    new = await arena.with_battles("a", 1)
    assert (new.num_wins, new.celo_rating) == (0, 1234)
    exported = "".join([line async for line in exported_votes(yard.state, "csv")])
    assert (exported.count(",a,b,"), exported.count(",a@2,b,")) == (4, 1)

    await redeployed(3)
    assert (await arena.with_battles("a", 4)).num_wins == 4


async def test_a_manager_starts_from_a_summary_that_has_a_later_edition(yard, arena):
    await arena.add(after(deployed("a"), *redeploy(2, **OTHER_WEIGHTS)), "b")
    await arena.votes.count(vote("a", "b", generation_a=2))
    summed = [vote("a", "b", generation_a=2).model_copy(update={"model_a": "a@2"})] * 2
    await arena.votes.save_summary(1, Tally().with_votes(summed).as_bytes())
    await yard.start("manager")
    await arena.with_battles("a", 2)  # which only the summary says


async def test_what_release_0_1_0_added_up_over_two_sets_of_weights_is_parted(yard, arena):
    votes = [vote("a", "b"), vote("a", "b"), vote("a", "b", "model_b", generation_a=2)]
    for each in votes:
        await arena.votes.count(each)
    await arena.votes.save_summary(3, Tally().with_votes(votes).as_bytes())
    for name in ("a", "unvoted"):
        for event in (quantized(), quantized(2, **OTHER_WEIGHTS)):
            await yard.state.records.publish(event.model_copy(update={"submission_id": name}))
        record = with_ledger(after(deployed(name), *redeploy(2, **OTHER_WEIGHTS)), editions={})
        await arena.add(with_fields(record, rating=rating(1100, 3, last_vote=3)))
    await arena.add("b")
    await yard.start("manager")
    assert (await arena.with_battles("a", 1)).num_wins == 0
    await arena.with_battles("b", 3)
    await yard.until("unvoted", lambda record: record.rating is None)
