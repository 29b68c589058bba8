from modelyard.services.predictor.prefixes import Prefixes


def test_the_longest_shared_start_wins_and_the_last_token_is_always_read():
    prefixes = Prefixes(100, divisible=True)
    prefixes.add([1, 2, 9], "short", 1)
    prefixes.add([1, 2, 3, 4], "long", 1)
    assert prefixes.find([1, 2, 3, 7, 8]) == (3, "long")
    assert prefixes.find([1, 2, 3, 4]) == (3, "long")
    assert prefixes.find([5, 1, 2]) == (0, None)


def test_an_indivisible_state_is_used_whole_or_not_at_all():
    prefixes = Prefixes(100, divisible=False)
    prefixes.add([1, 2], "short", 1)
    prefixes.add([1, 2, 3, 4], "long", 1)
    assert prefixes.find([1, 2, 3, 7, 8]) == (2, "short")


def test_the_least_recently_used_entry_makes_room():
    prefixes = Prefixes(100, divisible=True)
    prefixes.add([1], "one", 40)
    prefixes.add([2], "two", 40)
    prefixes.find([1, 0])
    prefixes.add([3], "three", 40)
    prefixes.add([4], "too large", 101)
    assert [prefixes.find([token, 0])[1] for token in (1, 2, 3, 4)] == ["one", None, "three", None]


def test_a_conversation_takes_one_entry():
    prefixes = Prefixes(100, divisible=True)
    for turn in ([1, 2], [1, 2, 3], [1]):
        prefixes.add(turn, "state", 10 * len(turn))
    assert prefixes.size == 30
