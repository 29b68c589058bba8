from modelyard.arena.tally import Tally
from tests.arena.standing import vote

VOTES = [
    vote("a", "b"),
    vote("b", "a", "model_b"),
    vote("c", "b", "tie"),
    vote("b", "a", generation_a=2),
    vote("c", "b", generation_b=2),
]


def test_results_begin_anew_for_a_redeployed_model_and_go_on_for_its_opponents():
    assert Tally().with_votes(VOTES).results({"a": 1, "b": 2}) == {
        "a": {"b": (2, 1, 0)},
        "b": {"a": (1, 0, 0), "c": (0, 1, 0)},
    }


def test_a_generation_with_no_votes_has_no_results():
    assert Tally().with_votes(VOTES).results({"a": 2, "new": 1}) == {"a": {}, "new": {}}


def test_a_tally_that_was_stored_goes_on_as_if_it_had_not_been():
    whole, generations = Tally().with_votes(VOTES), {"a": 1, "b": 2, "c": 1}
    for cut in range(len(VOTES) + 1):
        stored = Tally().with_votes(VOTES[:cut]).as_bytes()
        resumed = Tally.from_bytes(stored).with_votes(VOTES[cut:])
        assert resumed.results(generations) == whole.results(generations)


def test_more_votes_between_the_same_models_take_no_more_room():
    tally = Tally().with_votes(VOTES).with_battles({("b", "a", "tie"): 5_000_000})
    assert tally.counts.tolist() == [[2, 1, 5_000_000], [0, 1, 1]]
