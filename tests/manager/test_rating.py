import os

import pytest

from modelyard.arena.ratings import Method, rate
from modelyard.arena.tally import Tally
from modelyard.schemas.stages import Rated
from modelyard.services.manager import rating as rater
from tests.arena.standing import rating
from tests.records import deployed
from tests.waiting import eventually


async def test_votes_fill_the_ratings_on_the_records(yard, arena):
    await arena.add("a", "b", "unseen")
    await yard.start("manager", anchor_model="b", anchor_rating=1114)
    await arena.vote("a", "b", times=3)
    await arena.vote("b", "a", "tie")
    a, b = await arena.with_battles("a", 4), await arena.with_battles("b", 4)
    assert (a.num_wins, a.win_ratio, b.num_wins, b.celo_rating) == (3, 0.75, 0, 1114)
    assert a.celo_interval[0] < 1114 < a.celo_rating < a.celo_interval[1]
    assert (await yard.state.records.get("unseen")).celo_rating is None


async def test_a_vote_for_a_model_that_is_gone_still_counts(yard, arena):
    await arena.add("a", deployed("gone").model_copy(update={"status": "torndown"}))
    await yard.start("manager")
    await arena.vote("gone", "a")
    assert (await arena.with_battles("gone", 1)).num_wins == 1


async def test_a_battle_counts_once_however_often_and_late_it_comes(yard, arena):
    await arena.add("a", "b")
    replicas = [await yard.start("manager"), await yard.start("manager")]
    await arena.vote("a", "b", times=20, battle_id="one")
    await arena.with_battles("a", 1)
    for replica in replicas:
        await replica.stop()
    await yard.start("manager")
    await arena.vote("a", "b", "model_b", battle_id="one")
    await arena.vote("a", "b", "tie")
    await yard.drained()
    assert [vote.winner async for _, vote in arena.votes.read()] == ["model_a", "tie"]
    assert (await arena.with_battles("b", 2)).num_wins == 0


async def test_a_vote_that_compares_nothing_is_left_out(yard, arena):
    await arena.add("a", "b")
    await arena.add("story", ranking_group="stories")
    for other in ("nobody", "a", "story"):
        await arena.vote("a", other, battle_id="one")
    await yard.publish("battle.voted", {"battle_id": "one", "model_a": "a", "winner": "me"})
    await arena.vote("a", "b", battle_id="one", ranking_group="mistaken")
    await yard.start("manager")
    await arena.with_battles("a", 1)
    await yard.drained()
    counted = [(vote.model_b, vote.ranking_group) async for _, vote in arena.votes.read()]
    assert counted == [("b", "single")]


async def test_replicas_that_come_and_go_end_at_the_fit_of_all_votes(yard, arena):
    await arena.add("a", "b", "c")
    await yard.start("manager")
    for a, b in ("ab", "bc", "ca", "ba"):
        doomed = await yard.start("manager")
        await arena.vote(a, b, times=5)
        await doomed.stop()
    await arena.with_battles("a", 15)
    await yard.drained()
    expected = rate(Tally().with_votes([vote async for _, vote in arena.votes.read()]), Method())
    for model, true in expected.items():
        near = pytest.approx(true.celo_rating, abs=0.1)
        await yard.until(model, lambda record, near=near: record.celo_rating == near)
    assert sum(true.num_battles for true in expected.values()) == 40


async def test_a_wrong_rating_is_put_right_and_an_older_one_is_refused(yard, arena):
    await arena.add("a", "b")
    await arena.counted("a", "b", 2, 2)
    await yard.start("manager")
    last_vote = (await arena.with_battles("a", 4)).rating.last_vote
    older = await yard.state.records.commit(
        "a", Rated(rating=rating(7, 3, last_vote=last_vote - 1))
    )
    assert older.celo_rating == 1000
    await yard.state.records.commit("a", Rated(rating=rating(7, 4, last_vote=last_vote)))
    await yard.until("a", lambda record: record.celo_rating == 1000)


async def test_a_vote_rewrites_only_the_records_that_it_visibly_changes(yard, arena):
    await arena.add("a", "b", "far")
    await arena.counted("a", "b", 100, 100)
    await arena.counted("far", "a", 100, 100)
    await yard.start("manager", anchor_model="a")
    before = (await arena.with_battles("far", 200)).rating
    for battles in (201, 202):  # the second shows that the round of the first has ended
        await arena.vote("a", "b", "tie")
        await arena.with_battles("b", battles)
    assert (await yard.state.records.get("far")).rating.last_vote == before.last_vote


async def test_a_restart_goes_on_from_the_summary(yard, arena, monkeypatch):
    monkeypatch.setattr(rater, "VOTES_BETWEEN_SUMMARIES", 5)
    monkeypatch.setattr(rater, "_MOST_UNREAD", 4)
    await arena.add("a", "b")
    await arena.counted("a", "b", 5, 5)
    first = await yard.start("manager")
    await eventually(arena.votes.load_summary)
    await first.stop()
    await yard.state.link.jetstream.purge_stream(
        "KV_modelyard_votes"
    )  # so they cannot be read again
    await arena.vote("a", "b")
    await yard.start("manager")
    assert (await arena.with_battles("a", 11)).num_wins == 6


async def test_a_summary_larger_than_a_message_comes_back_whole_or_not_at_all(yard, arena):
    data = os.urandom(1_200_000)
    await arena.votes.save_summary(9, data)
    await arena.votes.save_summary(8, b"older")
    assert await arena.votes.load_summary() == (9, data)
    await (await yard.state.link.jetstream.key_value("modelyard_vote_summary")).delete("2")
    assert await arena.votes.load_summary() is None
