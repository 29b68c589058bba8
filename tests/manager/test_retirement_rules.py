from modelyard.arena.ratings import Method, rate
from modelyard.arena.tally import Tally
from modelyard.services.manager.rating import Fit
from modelyard.services.manager.retirement_rules import next_to_retire
from modelyard.settings import Settings
from tests.records import deployed, pending


def retired(battles, *, waiting=True, idle=None, **settings):
    tally = Tally().with_battles(battles)
    fit = Fit(1, tally, rate(tally, Method()))
    serving = [deployed(model) for model in tally.models]
    turned_away = pending("new") if waiting else None
    verdict = next_to_retire(serving, fit, idle or {}, turned_away, Settings(**settings))
    return verdict and verdict.submission_id


def close(a, b, lead):
    return {(a, b, "tie"): 100, (a, b, "model_a"): lead}


def test_nobody_makes_room_unless_somebody_waits():
    assert retired(close("a", "b", 2), waiting=False) is None
    assert retired(close("a", "b", 2)) == "b"


def test_nobody_makes_room_before_a_fair_number_of_battles():
    assert retired(close("a", "b", 2), fair_battles=103) is None


def test_a_champion_does_not_make_room_because_newcomers_were_lucky():
    assert retired({(new, "champion", "model_a"): 2 for new in "abc"}, fair_battles=5) is None


def test_of_several_pools_the_model_furthest_behind_its_best_makes_room():
    assert retired(close("a", "b", 2) | close("x", "y", 5)) == "y"


def test_a_setting_of_zero_turns_its_ground_off():
    rout, idle = {("a", "b", "model_a"): 50}, {"a": 1e9}
    assert retired(rout, idle=idle) == "b"
    assert retired(rout, idle=idle, retirement_risk=0) == "a"
    assert retired(rout, idle=idle, retirement_risk=0, idle_lifetime_seconds=0) is None
