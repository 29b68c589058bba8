import pytest

from modelyard.arena.board import board_of
from modelyard.arena.leaderboard import leaderboard, leaderboard_of
from modelyard.arena.ratings import Method, rate
from modelyard.arena.tally import Tally
from modelyard.schemas.prompting import Formatter
from tests.arena.standing import rated
from tests.records import pending

PAIRS = [("a", "b"), ("b", "c"), ("a", "c")]


def established(battles):
    each = {"model_a": battles * 3 // 5, "model_b": battles * 2 // 5}
    return Tally().with_battles({(*pair, won): n for pair in PAIRS for won, n in each.items()})


@pytest.mark.parametrize(("battles", "share"), [(5, 0.1), (50, 0.02), (500, 0.02)])
@pytest.mark.parametrize("anchor", [None, "b"])
def test_a_newcomers_first_win_hardly_moves_the_others_and_puts_it_last(battles, share, anchor):
    tally, method = established(battles), Method(anchor=anchor)
    before = rate(tally, method)
    after = rate(tally.with_battles({("new", "a", "model_a"): 1}), method, before)
    for name in "abc":
        assert before[name].steady is None
        low, high = before[name].celo_interval
        assert after[name].shown.interval == pytest.approx((low, high), abs=share * (high - low))
    [pool] = board_of(leaderboard_of(after)).pools
    assert [entry.model_name for entry in pool.ranked + pool.provisional] == [*"abc", "new"]
    assert pool.provisional[-1].rank is None


def test_nothing_jumps_at_the_battle_that_ranks_a_newcomer():
    nearly = established(500).with_battles({("new", "a", "model_a"): 12, ("new", "a", "tie"): 7})
    before, after = (
        rate(tally, Method()) for tally in (nearly, nearly.with_battles({("new", "a", "tie"): 1}))
    )
    assert [len(board_of(leaderboard_of(r)).pools[0].ranked) for r in (before, after)] == [3, 4]
    assert after["b"].shown.interval == pytest.approx(before["b"].shown.interval, abs=5)


def retired(record):
    return record.model_copy(update={"status": "inactive"})


@pytest.mark.parametrize(
    ("records", "keep", "verdict"),
    [
        ([rated("a", 1100), rated("b", 1059)], "a", "Keep a. It is ahead of b."),
        ([rated("a", 1100), rated("b", 1060)], None, "a and b cannot be told apart yet."),
        ([rated("a", 1100), rated("b", 900, 19)], None, "There are too few votes to say"),
        ([rated(name) for name in "abcdef"], None, "a, b, c and 3 others cannot be told apart"),
        (
            [retired(rated("a", 1100)), rated("b", 900)],
            "b",
            "Keep b. It is the only ranked model in service. a did better, but is out of service.",
        ),
    ],
)
def test_the_verdict_names_one_to_keep_only_once_its_interval_stands_clear(records, keep, verdict):
    [pool] = board_of(leaderboard(records)).pools
    assert (pool.keep, pool.verdict[: len(verdict)]) == (keep, verdict)


@pytest.mark.parametrize(
    ("one", "other", "differs"),
    [
        ({}, {"generation_params": {"top_k": 5}}, ["top k 40", "top k 5"]),
        ({}, {"reward_repo": "org/r"}, ["reward none", "reward org/r"]),
        ({}, {"formatter": Formatter()}, ["formatter chat template", "formatter own #"]),
        ({"model_name": "Twin"}, {"model_name": "Twin"}, ["one", "other"]),
        ({}, {"model_repo": "org/else", "generation_params": {"top_k": 5}}, ["", ""]),
        (
            {"model_name": "m [top_k=40]"},
            {"model_name": "m [top_k=5]", "generation_params": {"top_k": 5}},
            ["", ""],
        ),
    ],
)
def test_rows_of_one_model_or_name_say_what_their_names_do_not(one, other, differs):
    board = board_of(leaderboard([pending("one", **one), pending("other", **other)]))
    assert ["".join(entry.differs.partition("#")[:2]) for entry in board.unrated] == differs
