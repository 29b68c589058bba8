import math
from collections import Counter
from random import Random

import choix
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from benchmarks.ratings_simulation import counted, coverage, long_history, name, random_battles
from modelyard.arena import bradley_terry
from modelyard.arena.ratings import Method, rate
from modelyard.arena.tally import Tally

NO_PRIOR = Method(prior_points=100_000)


@pytest.fixture(autouse=True)
def _one_thread():
    with threadpool_limits(1, "blas"):
        yield


def rated(battles, method=None):
    return rate(Tally().with_battles(battles), method or Method())


def figures(ratings):
    return np.array([(r.celo_rating, *r.celo_interval) for _, r in sorted(ratings.items())])


def width(rating):
    return rating.celo_interval[1] - rating.celo_interval[0]


def sample(models=8, battles=1500, ties=0.3):
    random = np.random.default_rng(1)
    return random_battles(random, random.normal(0, 120, models), battles, ties)


@pytest.mark.parametrize("ties", [0, 0.3])
def test_without_the_prior_ratings_agree_with_choix(ties):
    columns = sample(ties=ties)
    halves = []
    for a, b, winner in zip(*columns, strict=True):
        halves += [[(a, b), (a, b)], [(b, a), (b, a)], [(a, b), (b, a)]][winner]
    logits = choix.ilsr_pairwise(8, halves)
    expected = 1000 + (logits - logits.mean()) * 400 / math.log(10)
    assert figures(rated(counted(*columns), NO_PRIOR))[:, 0] == pytest.approx(expected, abs=0.02)


def test_ten_wins_for_each_loss_are_400_points_with_the_textbook_interval():
    battles = {("a", "b", "model_a"): 1000, ("b", "a", "model_a"): 100}
    ratings = rated(battles, Method(100_000, anchor="b", anchor_rating=1114))
    margin = 1.96 * math.sqrt(1 / 1000 + 1 / 100) * 400 / math.log(10)
    assert ratings["b"].celo_interval == (1114, 1114)
    assert ratings["a"].celo_interval == pytest.approx((1514 - margin, 1514 + margin), abs=0.02)
    assert [(r.num_battles, r.num_wins) for r in ratings.values()] == [(1100, 1000), (1100, 100)]


@pytest.mark.parametrize("ties", [0, 0.3])
def test_intervals_cover_the_truth_95_times_in_100(ties):
    assert 0.93 <= coverage(200, ties=ties, battles=600) <= 0.97


def test_the_order_and_the_sides_of_votes_do_not_matter():
    battles = list(Counter(counted(*sample())).elements())
    expected = figures(rated(Counter(battles)))
    Random(0).shuffle(battles)
    other = {"model_a": "model_b", "model_b": "model_a", "tie": "tie"}
    tally, ratings = Tally(), {}
    for start in range(0, len(battles), 100):
        tally = tally.with_battles(Counter((b, a, other[w]) for a, b, w in battles[start:][:100]))
        ratings = rate(tally, Method(), ratings)
    assert figures(ratings) == pytest.approx(expected, abs=0.011)


@pytest.mark.parametrize("method", [Method(), NO_PRIOR])
@pytest.mark.parametrize("wins", [1, 30, 1_000_000])
def test_an_unbeaten_model_has_a_finite_rating(wins, method):
    ratings = rated({("a", "b", "model_a"): wins, ("b", "c", "model_a"): wins}, method)
    assert np.isfinite(figures(ratings)).all()
    assert ratings["a"].celo_rating > ratings["b"].celo_rating > ratings["c"].celo_rating


@pytest.mark.parametrize("winner", ["model_a", "tie"])
def test_one_vote_leaves_a_wide_interval(winner):
    assert width(rated({("a", "b", winner): 1})["a"]) > 400


def test_models_that_never_met_are_in_pools_of_their_own_until_they_do():
    battles = {("a", "b", "model_a"): 9, ("c", "d", "tie"): 4, ("e", "d", "model_b"): 4}
    tally, method = Tally().with_battles(battles), Method(anchor="a", anchor_rating=1500)
    apart = rate(tally, method)
    assert [rating.pool for rating in apart.values()] == list("aaccc")
    assert np.mean([apart[model].celo_rating for model in "cde"]) == pytest.approx(1000, abs=0.01)
    joined = rate(tally.with_battles({("e", "b", "tie"): 1}), method, apart)
    assert {rating.pool for rating in joined.values()} == {"a"}


def test_a_vote_leaves_other_pools_unfitted():
    tally = Tally().with_battles({("a", "b", "tie"): 1, ("c", "d", "tie"): 1})
    before = rate(tally, Method())
    narrower = Method(prior_points=10)  # which shows in whatever is fitted again
    after = rate(tally.with_battles({("c", "d", "model_a"): 1}), narrower, before)
    assert after["a"] == before["a"] != rate(tally, narrower)["a"]
    assert after["c"].celo_rating > before["c"].celo_rating


@pytest.mark.parametrize("anchor", [None, name(150)])
@pytest.mark.parametrize("blocks", [40, 150])
def test_a_large_pool_has_the_same_ratings_and_nearly_the_same_intervals(
    monkeypatch, anchor, blocks
):
    tally = long_history(np.random.default_rng(0), 300, 30_000)
    tally = tally.with_battles({("newcomer", name(290), "model_a"): 2})
    exact = rate(tally, Method(anchor=anchor))
    monkeypatch.setattr(bradley_terry, "MOST_BLOCKS", blocks)
    blocked = rate(tally, Method(anchor=anchor))
    assert figures(blocked)[:, 0] == pytest.approx(figures(exact)[:, 0], abs=0.011)
    for model, rating in exact.items():
        assert width(blocked[model]) == pytest.approx(width(rating), rel=0.15), model


def test_no_battles_give_no_ratings():
    assert rated({}) == {}
