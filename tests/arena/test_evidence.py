import numpy as np
import pytest

from benchmarks.retirement import battles_to_retire, wrong_retirements
from modelyard.arena.evidence import Contender, find_weakness, log_evidence, log_needed
from modelyard.arena.ratings import Method, rate
from modelyard.arena.tally import Tally


def loser(scores, *, pinned="", gone="", keep_best=1):
    """`scores` maps two one-letter models to the wins of each."""
    battles = {}
    for (a, b), (wins, losses) in scores.items():
        battles |= {(a, b, "model_a"): wins, (a, b, "model_b"): losses}
    tally = Tally().with_battles(battles)
    ratings, results = rate(tally, Method()), tally.results(dict.fromkeys(tally.models, 1))
    pool = [Contender(m, ratings[m], results[m], m in pinned) for m in ratings if m not in gone]
    weakness = find_weakness(pool, risk=0.03, keep_best=keep_best, fair_battles=100)
    return weakness and weakness.loser.submission_id


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (3, 20), (500, 560)])
def test_a_fair_battle_is_expected_to_leave_the_evidence_as_it_is(wins, losses):
    after = np.exp(log_evidence([wins + 1, wins], [losses, losses + 1]))
    assert after.mean() == pytest.approx(np.exp(log_evidence(wins, losses)))


def test_exactly_computed_the_risk_over_20_000_looks_is_within_its_bound():
    # The chance of each count of wins, among the runs that have not yet reached the bar.
    chances, fewest, wronged = np.ones(1), 0, 0.0
    needed = log_needed(10, 0.03)
    for battles in range(1, 20_001):
        chances = np.convolve(chances, [0.5, 0.5])[:1500]
        if log_evidence(fewest, battles - fewest) >= needed:
            wronged, chances, fewest = wronged + chances[0], chances[1:], fewest + 1
    assert 0.02 < 10 * wronged <= 0.03


def test_a_model_50_points_weaker_retires_within_a_median_of_1000_battles():
    assert np.median(battles_to_retire(11, 50, by_wins=True)) <= 1000


def test_equal_models_are_left_alone():
    assert len(wrong_retirements(20, 20_000)) <= 1


def test_an_even_score_is_no_evidence_and_a_rout_is():
    assert loser({"ab": (5000, 5000)}) is None
    assert loser({"ab": (5, 0)}) is None
    assert loser({"ab": (20, 0)}) == "b"


def test_a_pinned_model_stays_and_shields_nobody():
    assert loser({"ab": (90, 10)}, pinned="b") is None
    assert loser({"ab": (900, 100), "bc": (90, 10)}, pinned="c") == "b"


def test_the_best_few_stay():
    scores = {"ab": (900, 100), "bc": (90, 10)}
    assert loser(scores, keep_best=2) == "c"
    assert loser(scores, keep_best=2, gone="c") is None


def test_losses_to_a_model_that_has_gone_do_not_count():
    assert loser({"ab": (300, 100), "bc": (50, 52)}, gone="a") is None


def test_a_runner_up_waits_for_those_below_it_but_not_for_a_newcomer():
    assert loser({"ab": (300, 100), "bc": (55, 45)}) is None
    assert loser({"ab": (300, 100), "bc": (2, 1)}) == "b"
