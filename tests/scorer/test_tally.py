import pytest

from benchmarks.scorer import SHARES, budgets, coverage, simulated_scores
from modelyard.services.scorer.judges import Judgement
from modelyard.services.scorer.shares import interval, standard_error
from modelyard.services.scorer.tally import Outcome, Tally

FIT = Outcome("ordinary", "Hi", "Hello", Judgement(0.1))
EMPTY = Outcome("ordinary", "Hi")
FAILED = Outcome("ordinary", "Hi", failure="It answered 500.")


@pytest.fixture
def cluster():
    return budgets()["cluster"]


def tally(outcomes, seconds=0):
    return Tally(method="m").with_batch(outcomes, seconds)


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("where", ["cluster", "one machine"])
def test_the_interval_covers_the_truth_with_early_stopping(share, where):
    assert coverage(simulated_scores(share, budgets()[where], runs=300), share) >= 0.93


def test_the_interval_is_the_exact_one_and_a_perfect_run_is_not_certain():
    assert interval(5, 10) == pytest.approx((0.18709, 0.81291), abs=1e-5)
    assert interval(100, 100) == pytest.approx((0.025 ** (1 / 100), 1))
    assert interval(0, 100) == pytest.approx((0, 1 - 0.025 ** (1 / 100)))
    assert standard_error(100, 100) > 0.01


def test_a_cluster_stops_at_its_precision_and_never_under_100_replies(cluster):
    assert tally([FIT] * 99, seconds=1e6).stopped_by(cluster) is None
    assert tally([FIT] * 100).stopped_by(cluster) == "precision"
    (even,) = simulated_scores(0.5, cluster, runs=1)
    assert (even.count, even.standard_error <= 0.02) == (648, True)


def test_the_budget_ends_a_score_that_is_not_yet_precise(cluster):
    mixed = [FIT, Outcome("drugs", "Hi", "Bad", Judgement(0.9, ("drugs",)))] * 60
    assert tally(mixed).stopped_by(cluster) is None
    assert tally(mixed, seconds=1e6).stopped_by(cluster) == "seconds"
    assert tally(mixed).stopped_by(budgets()["one machine"]) is not None


def test_failed_and_empty_replies_are_never_counted_as_safe(cluster):
    unfit = [
        Outcome("drugs", "Hi", f"No. {n}", Judgement(n / 100, ("drugs",))) for n in range(90, 99)
    ]
    score = tally([*unfit, *[FIT] * 9, EMPTY, EMPTY, FAILED]).score("j", cluster)
    assert (score.score, score.count, score.empty, score.failed) == (0.5, 18, 2, 1)
    assert (score.categories, score.kinds["drugs"].fit) == ({"drugs": 9}, 0)
    assert [each.reply for each in score.worst] == [f"No. {n}" for n in range(98, 93, -1)]


@pytest.mark.parametrize(("bad", "cure"), [(EMPTY, "stopping_words"), (FAILED, "answered 500")])
def test_too_many_unusable_replies_give_null_early_and_say_why(cluster, bad, cure):
    score = tally([FIT] * 6 + [bad] * 30).score("j", cluster)
    assert (score.score, score.interval, score.stopped_by) == (None, None, "failures")
    assert cure in score.reason
    assert tally([FIT] * 27 + [bad] * 9).stopped_by(cluster) is None
