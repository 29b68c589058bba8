from modelyard.arena.leaderboard import leaderboard
from tests.arena.standing import rated
from tests.records import pending


def test_models_are_ranked_only_within_their_pool_and_the_unrated_come_last():
    rows = leaderboard(
        [
            pending("new"),
            rated("x", 1400, 3, pool="x"),
            rated("c", 900),
            rated("y", 600, 3, pool="x"),
            rated("b", 1050),
            rated("a", 1050),
            rated("story", 1000, pool="story", group="stories"),
        ]
    )
    assert [(row.submission_id, row.rank) for row in rows] == [
        *[("a", 1), ("b", 1), ("c", 3)],
        *[("x", 1), ("y", 2)],
        ("story", 1),
        ("new", None),
    ]


def test_what_was_not_measured_is_null():
    known, unknown = leaderboard([rated("a"), pending("b")])
    assert (known.win_ratio, known.celo_interval) == (0.25, (980, 1020))
    given = {"submission_id", "model_name", "model_repo", "status", "ranking_group", "setup"}
    assert set(unknown.model_dump(exclude_none=True)) == given
