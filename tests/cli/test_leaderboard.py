import pytest

from modelyard.state.votes import Votes
from tests.arena.standing import vote
from tests.records import pending
from tests.stack_process import Home

HEADER = "model_a,model_b,winner\n"


async def test_a_file_of_battles_is_rated_with_no_stack(tmp_path):
    file = tmp_path / "battles.csv"
    file.write_text(HEADER + "b,a,model_b\n" * 30 + "b,a,model_a\n" * 3 + "a,a,tie\n")
    anchored = Home(tmp_path, anchor_model="b", anchor_rating=1114, rating_prior_points=100_000)
    result = await anchored.run("leaderboard", "--battles", file, "--json")
    assert [(row["submission_id"], row["rank"]) for row in result.json] == [("a", 1), ("b", 2)]
    assert [row["celo_rating"] for row in result.json] == pytest.approx([1514, 1114], abs=0.01)
    assert "against itself are left out: 1" in result.stderr


async def test_the_table_parts_the_pools_and_shows_names_as_text(tmp_path):
    file = tmp_path / "battles.csv"
    file.write_text(HEADER + "a,[red]b\x1b[0m,model_a\n" * 30 + "x,y,tie\n" * 20)
    result = await Home(tmp_path).run("leaderboard", "--battles", file)
    table, *verdicts = result.stdout.strip().split("\n\n")
    assert verdicts == [
        "Pool 1: Keep a. It is ahead of [red]b\N{REPLACEMENT CHARACTER}[0m.",
        "Pool 2: x and y cannot be told apart yet.",
    ]
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [
        *[["--", "pool"], ["1", "a"], ["2", "[red]b\N{REPLACEMENT CHARACTER}[0m"]],
        *[["--", "pool"], ["1", "x"], ["1", "y"]],
    ]
    assert "cannot be compared" in result.stderr


async def test_a_bad_file_is_a_wrong_call(tmp_path):
    result = await Home(tmp_path).run("leaderboard", "--battles", tmp_path / "none.csv", status=2)
    assert "none.csv: No such file" in result.stderr


async def test_the_exported_votes_give_the_live_leaderboard(yard, nats_server, tmp_path):
    for model in ("a", "b", "unrated"):
        await yard.state.records.create(pending(model))
    votes = await Votes.open(yard.state.link)
    for winner in ("model_b", "model_b", "tie"):
        await votes.count(vote("a", "b", winner, voter="=cmd"))
    await yard.start("manager")
    for model in "ab":
        await yard.until(model, lambda record: record.num_battles == 3)
    home = Home(tmp_path, nats_url=nats_server.url)
    *live, unrated = (await home.run("leaderboard", "--json")).json
    assert (unrated["submission_id"], unrated["celo_rating"]) == ("unrated", None)
    exported = (await home.run("votes")).stdout
    assert exported.count(",'=cmd\n") == 3
    for flags in ([], ["--format", "csv"]):
        as_json = await home.run("votes", "--json", *flags)
        assert as_json.stdout.count('"voter": "=cmd"') == 3
        assert ("--json replaces --format csv" in as_json.stderr) == bool(flags)
    read_back = await home.run("leaderboard", "--battles", "/dev/stdin", "--json", stdin=exported)
    for key in ("submission_id", "celo_rating", "celo_interval", "num_battles", "win_ratio"):
        assert [row[key] for row in read_back.json] == [row[key] for row in live]
