import itertools
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.racing import (
    all_pairs_until_told,
    ever_has_winner,
    newcomer_pairs,
    run,
    spread_out,
)
from benchmarks.simulated_judge import JUDGES, Field
from modelyard.arena.racing import Pair, Race

TYPICAL = JUDGES["typical"]


def finish(race, judge):
    asked = []
    while pairs := race.next_round():
        asked += pairs
        for pair in pairs:
            race.record(pair, judge(pair))
    return asked


def level(names, prompts=40, **how):
    return Race({name: [100] * prompts for name in names}, correct_length=True, **how)


@pytest.mark.parametrize("name", JUDGES)
def test_the_simulated_truth_is_the_mean_score_at_equal_length(name):
    judge = replace(JUDGES[name], length_bias="none")
    field = Field(judge, [judge.gap(0.75), 0], 20_000, seed=0)
    assert field.scores[:, 0, 1].mean() == pytest.approx(0.75, abs=0.01)
    assert list(field.truth.values()) == pytest.approx([0.75, 0.25], abs=1e-3)


def test_a_plainly_better_one_of_two_is_told_on_forty_prompts():
    ends = [run(Field(TYPICAL, [TYPICAL.gap(0.8), 0], 40, seed)) for seed in range(40)]
    assert np.mean([end.first_wins for end in ends]) >= 0.85


@pytest.mark.parametrize(("count", "runs"), [(2, 120), (16, 6)])
def test_equal_candidates_seldom_get_a_winner(count, runs):
    ends = [run(Field(TYPICAL, [0] * count, 40, seed)) for seed in range(runs)]
    assert np.mean([end.has_winner for end in ends]) <= 0.05


def test_looking_after_every_vote_does_not_make_a_winner():
    fields = (Field(JUDGES["person"], [0, 0], 30, seed) for seed in range(25))
    assert sum(map(ever_has_winner, fields)) <= 1


def test_intervals_cover_also_for_those_dropped_early():
    ends = [run(Field(TYPICAL, spread_out(TYPICAL, 8), 200, seed)) for seed in range(12)]
    assert np.mean([list(end.covered.values()) for end in ends]) >= 0.93
    widths = [e.high - e.low for end in ends for e in end.standing.estimates.values()]
    assert np.median(widths) < 0.4


def test_the_best_of_sixteen_takes_under_a_third_of_the_calls_of_all_pairs():
    ends = [run(Field(TYPICAL, spread_out(TYPICAL, 16), 1000, seed)) for seed in range(3)]
    assert all(end.first_wins for end in ends)
    everything = sum(all_pairs_until_told(end.field, 0) for end in ends)
    assert sum(len(end.asked) for end in ends) < everything / 3


def test_a_candidate_that_is_clearly_behind_gets_no_more_calls():
    asked = finish(level("abz", 200), lambda pair: 1.0 if pair.b == "z" else 0.5)
    assert sum("z" in pair for pair in asked) <= 25
    assert sum("z" not in pair for pair in asked) == 200


@pytest.mark.parametrize("name", ["noisy", "steady", "tying"])
def test_a_candidate_that_is_only_longer_wins_only_uncorrected(name):
    fields = [Field(JUDGES[name], [0, 0], 200, seed, wordiness=[2, 1]) for seed in range(10)]
    ends = [run(field) for field in fields]
    assert sum(end.first_wins for end in ends) <= 1
    assert np.mean([end.standing.length_bias for end in ends]) > 0.05
    uncorrected = Race(fields[0].lengths, correct_length=False)
    finish(uncorrected, fields[0].score)
    standing = uncorrected.standing()
    assert (standing.best, standing.rivals, standing.length_bias) == (fields[0].names[0], (), None)


def test_where_length_and_strength_cannot_be_told_apart_more_prompts_are_not_promised():
    race = Race({"a": [200] * 500, "b": [100] * 500}, correct_length=True)
    finish(race, lambda pair: 1.0)
    standing = race.standing()
    assert (standing.rivals, standing.enough) == (("b",), None)
    assert standing.blurred_by_length
    assert standing.estimates["a"].low < 0.5


def test_as_many_prompts_as_it_asks_for_tell_them_apart():
    def standing_on(prompts):
        race = level("ab", prompts)
        finish(race, lambda pair: float(pair.prompt % 5 < 3))
        return race.standing()

    assert not standing_on(40).blurred_by_length
    enough = standing_on(40).enough
    assert standing_on(enough).rivals == ()
    assert standing_on(enough // 3).rivals == ("b",)


def test_the_first_round_is_small_and_drawn_from_the_whole_file():
    prompts = [pair.prompt for pair in level("ab", 1000).next_round()]
    assert len(prompts) == 4
    assert max(prompts) - min(prompts) > 250


@pytest.mark.parametrize("seed", range(4))
def test_a_race_that_is_cut_off_anywhere_goes_on_with_the_same_pairs(seed):
    field = Field(TYPICAL, spread_out(TYPICAL, 7), 40, seed)
    whole, random = run(field), np.random.default_rng(seed)
    race, known = field.race(), {}
    stop = random.integers(len(whole.asked))
    while len(known) < stop:
        # Concurrent calls end in any order, and a cache may hold either orientation.
        pairs = race.next_round()
        pair = pairs[random.integers(len(pairs))]
        race.record(pair, field.score(pair))
        known[Pair(pair.prompt, pair.b, pair.a)] = 1 - field.score(pair)

    resumed = field.race(known, names=field.names[::-1])
    assert resumed.next_round() == race.next_round()
    assert len(known) + len(list(field.verdicts(resumed))) == len(whole.asked)
    assert resumed.standing() == whole.standing
    assert field.race(whole.asked).next_round() == []


def test_one_more_candidate_costs_only_its_own_pairs():
    own, others = np.sum(
        [
            newcomer_pairs(Field(TYPICAL, spread_out(TYPICAL, 6), 100, seed), place)
            for seed, place in itertools.product(range(2), range(6))
        ],
        axis=0,
    )
    assert own > 9 * others


def test_a_pair_without_a_verdict_is_neither_asked_again_nor_evidence():
    race = level("abc", 10)
    asked = finish(race, lambda pair: None)
    assert len(asked) == len(set(asked)) == 30
    standing = race.standing()
    assert (standing.best, standing.prompts) == (None, 0)
    assert set(standing.estimates.values()) == {(0.5, 0.0, 1.0)}


def test_a_candidate_without_a_verdict_stays_a_rival():
    known = {Pair(prompt, "b", "c"): 1.0 for prompt in range(40)}
    standing = level("abc", known=known).standing()
    assert (standing.best, standing.rivals) == ("b", ("a",))


def test_a_clean_sweep_ends_early_with_an_interval_that_reaches_one():
    race = level("ab", 1000)
    assert len(finish(race, lambda pair: 0.0)) <= 16
    _, low, high = race.standing().estimates["b"]
    assert 0.5 < low < high == 1


@pytest.mark.parametrize(("names", "prompts"), [("a", 40), ("ab", 0), ("", 0)])
def test_with_nothing_to_compare_nothing_is_asked(names, prompts):
    race = level(names, prompts)
    assert race.next_round() == []
    assert race.standing().best is None
