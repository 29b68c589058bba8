from collections import Counter
from random import Random

import numpy as np
import pytest

from modelyard.arena.pairing import choose_pair, pair_chances
from modelyard.errors import PermanentError
from tests.arena.standing import rated, rating
from tests.records import deployed


def test_every_pair_comes_up_on_both_sides_alike():
    records, random = [rated("a"), rated("b", 1300), deployed("c")], Random(0)
    pairs = (choose_pair(records, random) for _ in range(1500))
    drawn = Counter((a.submission_id, b.submission_id) for a, b in pairs)
    assert sorted(map("".join, drawn)) == ["ab", "ac", "ba", "bc", "ca", "cb"]
    for (a, b), count in drawn.items():
        assert abs(count - drawn[b, a]) < 3 * (count + drawn[b, a]) ** 0.5


def test_close_rivals_meet_more_often_than_a_mismatch():
    chances = pair_chances([rating(1000), rating(1010), rating(1500)])
    assert chances[0, 1] > 2 * chances[0, 2]
    assert chances.sum() == pytest.approx(1)


def test_a_newcomer_gets_most_battles_but_not_all():
    chances = pair_chances([None, *[rating()] * 9])
    assert 0.6 < 2 * chances[0].sum() < 0.85


def test_pools_that_never_met_are_brought_together():
    chances = pair_chances([rating(), rating(), rating(1400, pool="c"), rating(600, pool="c")])
    assert 2 * chances[:2, 2:].sum() > 0.9


def test_a_hopeless_mismatch_can_still_be_drawn():
    assert np.allclose(pair_chances([rating(0), rating(90_000)]), [[0, 0.5], [0.5, 0]])


def test_one_model_makes_no_battle():
    with pytest.raises(PermanentError, match="needs two deployed models"):
        choose_pair([deployed()], Random(0))
