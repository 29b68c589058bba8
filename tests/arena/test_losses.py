import math

import numpy as np
import pytest

from benchmarks.racing import TAILS, gaps_covered, simulated_losses
from modelyard.arena.losses import loss_standing

SIZES = [10, 30, 20, 40, 25, 15]
BASE = np.array([35.0, 30.0, 70.0, 50.0, 90.0, 12.0])


def worse_by(gap):
    return BASE + gap * np.array(SIZES) + [0.1, -0.2, 0.1, 0.2, -0.1, -0.1]


def test_a_small_steady_gap_is_told_however_much_conversations_differ():
    standing = loss_standing({"b": worse_by(0.05), "a": BASE}, SIZES, {"a", "b"})
    assert (standing.best, standing.rivals, standing.enough) == ("a", (), None)
    a, b = standing.estimates.values()
    assert a.value == sum(BASE) / sum(SIZES)
    assert b.low > a.value
    assert a.high - a.value == pytest.approx(b.value - b.low)


@pytest.mark.parametrize(("prompts", "quantile"), [(2, 15.8945), (10, 2.3984), (1000, 2.0564)])
def test_on_even_conversations_the_margin_is_students(prompts, quantile):
    losses = [49.0, 51.0] * (prompts // 2)
    value, _, high = loss_standing({"a": losses}, [1] * prompts, {"a"}).estimates["a"]
    assert high - value == pytest.approx(quantile / math.sqrt(prompts - 1), rel=1e-3)


def test_a_rival_is_one_whose_interval_holds_the_best_loss():
    for seed in range(30):
        standing = simulated_losses("normal", np.arange(6) * 0.03, 30, seed)
        (_, best), *others = standing.estimates.items()
        assert standing.rivals == tuple(name for name, e in others if e.low <= best.value)


@pytest.mark.parametrize("tail", TAILS)
def test_equal_candidates_seldom_get_a_winner_and_intervals_cover(tail):
    for count, runs in ((2, 300), (16, 30)):
        standings = [simulated_losses(tail, [0] * count, 50, seed) for seed in range(runs)]
        assert np.mean([not each.rivals for each in standings]) <= 0.05
        assert np.mean([gaps_covered(each, [0] * count) for each in standings]) >= 0.93


@pytest.mark.parametrize("noise", [0, 1e-5])
def test_candidates_that_differ_by_float_noise_can_never_be_told_apart(noise):
    standing = loss_standing({"a": BASE, "b": BASE + noise * np.array(SIZES)}, SIZES, {"a", "b"})
    assert (standing.rivals, standing.enough) == (("b",), None)


def test_one_that_is_no_contender_is_measured_but_is_neither_best_nor_rival():
    sums = {"flagged": worse_by(-0.5), "twin": BASE, "a": BASE, "b": worse_by(0.5)}
    standing = loss_standing(sums, SIZES, {"a", "b"})
    assert (standing.best, standing.rivals) == ("a", ())
    assert list(standing.estimates) == ["a", "b", "flagged", "twin"]
    assert loss_standing(sums, SIZES, ()).best is None


def test_one_conversation_tells_nothing():
    standing = loss_standing({"a": [10, 0], "b": [90, 0]}, [10, 0], {"a", "b"})
    assert (standing.rivals, standing.prompts) == (("b",), 1)
    assert np.isfinite(list(standing.estimates.values())).all()


def test_one_huge_conversation_does_not_decide():
    sums = {"a": [20.0] * 20 + [10_000], "b": [20.0] * 20 + [15_000]}
    assert loss_standing(sums, [10] * 20 + [5000], sums).rivals == ("b",)


@pytest.mark.parametrize("ruin", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_gets_no_estimate(ruin):
    standing = loss_standing({"a": BASE, "b": [ruin, *BASE[1:]]}, SIZES, {"a", "b"})
    assert list(standing.estimates) == ["a"]


def test_no_conversations_are_no_evidence():
    assert loss_standing({"a": []}, [], {"a"}).best is None


def test_as_many_conversations_as_it_asks_for_tell_them_apart():
    def standing_on(prompts):
        sums = {"a": [20.0] * prompts, "b": [19.2, 21.2] * (prompts // 2)}
        return loss_standing(sums, [10] * prompts, sums)

    enough = standing_on(20).enough
    assert standing_on(enough).rivals == ()
    assert standing_on(enough // 6 * 2).rivals == ("b",)
