import asyncio
import csv
import json
from collections import Counter

import pytest

from modelyard.schemas.arena import Rating, Vote
from modelyard.schemas.prompting import Formatter
from modelyard.schemas.stages import Rated, now
from modelyard.state.battles import Battles
from modelyard.state.votes import Votes
from tests.gateway import harness
from tests.gateway.harness import HELLO
from tests.inference.tiny_tokenizers import CHATML, tiny_tokenizer, tokenizer_files
from tests.records import deployed
from tests.vllm_standin import Fault
from tests.waiting import eventually

REPLIES = {"alpha": "Apples.", "beta": "Berries."}


@pytest.fixture
async def pair(site):
    return [await site.deploy(name, reply=reply) for name, reply in REPLIES.items()]


async def begin(caller, **fields):
    battle = await caller.post("/battles", HELLO | fields)
    return battle, f"/battles/{battle['battle_id']}/vote"


async def test_a_battle_is_blind_and_shuffled_until_its_vote_says_who_was_who(site, pair):
    await site.deploy("loner", ranking_group="other")
    firsts = Counter()
    for _ in range(30):
        answer = await site.vera.send("POST", "/battles", HELLO)
        assert set(answer.json) == {"battle_id", "reply_a", "reply_b"}
        assert not any(name in answer.text + str(answer.headers) for name in REPLIES)
        firsts[answer.json["reply_a"]] += 1
    assert set(firsts) == set(REPLIES.values())
    assert await site.yard.subjects() == []
    battle = answer.json
    verdict = await site.vera.post(f"/battles/{battle['battle_id']}/vote", {"winner": "model_b"})
    assert [REPLIES[verdict[f"model_{side}"]] for side in "ab"] == [
        battle["reply_a"],
        battle["reply_b"],
    ]
    [event] = await site.yard.events("battle.voted")
    assert (event["voter"], event["ranking_group"]) == ("vera", "single")
    assert all(event[key] == verdict[key] for key in ("battle_id", "model_a", "model_b", "winner"))
    for name in REPLIES:
        await eventually(lambda name=name: site.yard.state.activity.last_request(name))


async def test_a_battle_needs_two_models_of_one_group(site):
    await site.deploy("alpha")
    await site.deploy("beta", ranking_group="other")
    assert (await site.vera.send("POST", "/battles", HELLO)).refusal == (409, "too_few_models")
    await site.deploy("gamma", ranking_group="other")
    await begin(site.vera, ranking_group="other")
    answer = await site.vera.send("POST", "/battles", HELLO | {"ranking_group": "single"})
    assert answer.refusal == (409, "too_few_models")


async def test_two_named_models_battle_blind_across_groups_and_are_not_rated(site, pair):
    await site.deploy("loner", reply="Lemons.", ranking_group="other")
    firsts = set()
    while len(firsts) < 2:
        battle, path = await begin(site.vera, models=["loner", "beta"])
        assert {battle["reply_a"], battle["reply_b"]} == {"Lemons.", "Berries."}
        assert "loner" not in json.dumps(battle)
        firsts.add(battle["reply_a"])
    assert "does not count" in battle["notes"][0]
    verdict = await site.vera.post(path, {"winner": "model_a"})
    assert verdict["model_a"] == ("loner" if battle["reply_a"] == "Lemons." else "beta")
    assert (await site.vera.send("POST", path, {"winner": "tie"})).status == 409
    assert await site.yard.subjects() == []


async def test_a_battle_gives_openai_messages_to_each_model_under_its_own_parameters(site):
    templated = await site.deploy("alpha", params={"max_output_tokens": 9})
    formatted = await site.deploy("beta", formatter=Formatter())
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ]
    await site.vera.post("/battles", {"messages": messages})
    [one], [other] = templated.requests, formatted.requests
    assert (one["max_tokens"], other["max_tokens"]) == (9, 64)
    decode = tiny_tokenizer().decode
    assert "system\nBe brief." in decode(one["prompt"])
    assert decode(other["prompt"]).endswith("Be brief.\n####\n\n<START>\nYou: Hello\nBot:")


async def test_messages_that_a_template_refuses_bench_no_model(site, monkeypatch):
    picky = "{% for m in messages if m.content == 'Arr' %}{{ raise_exception('no') }}{% endfor %}"
    files = tokenizer_files(template=picky + CHATML)
    monkeypatch.setattr(harness, "tokenizer_files", lambda: files)
    alpha = await site.deploy("alpha")
    await site.deploy("beta", formatter=Formatter())
    refused = {"messages": [{"role": "user", "content": "Arr"}]}
    answer = await site.vera.send("POST", "/battles", refused)
    assert (answer.status, "alpha" in answer.message) == (400, False)

    await site.deploy("gamma", formatter=Formatter())
    await site.vera.post("/battles", refused)
    for _ in range(40):
        await begin(site.vera)
        if alpha.requests:
            break
    assert alpha.requests


async def test_a_battle_that_is_asked_for_wrongly_is_refused_by_name(site, pair):
    hello = [{"role": "user", "content": "Hello"}]
    for body, (status, words) in [
        ({"models": ["alpha"]}, (400, "two different")),
        ({"models": ["alpha", "alpha"]}, (400, "two different")),
        ({"models": ["alpha", "nobody"]}, (404, "no submission nobody")),
        ({"models": list(REPLIES), "ranking_group": "single"}, (400, "Give one of them")),
        ({"messages": hello, "memory": "A pirate."}, (400, "Leave out memory")),
        ({"messages": []}, (400, "messages")),
        ({"messages": hello, "tools": []}, (400, "tools")),
    ]:
        answer = await site.vera.send("POST", "/battles", body)
        assert (answer.status, words in answer.message) == (status, True), answer.message


async def test_racing_votes_on_two_replicas_count_once(site, pair):
    voters = [site.vera, site.vera.at((await site.start_gateway())[0])]
    _, path = await begin(site.vera)
    votes = [(voter, winner) for winner in ("model_a", "model_b", "tie") for voter in voters]
    answers = await asyncio.gather(*(v.send("POST", path, {"winner": w}) for v, w in votes))
    [event] = await site.yard.events("battle.voted")
    assert [a.status for a in answers] == [200 if w == event["winner"] else 409 for _, w in votes]


async def test_a_vote_needs_a_battle_and_a_side(site, pair):
    _, path = await begin(site.vera)
    assert (
        "'model_a', 'model_b' or 'tie'"
        in (await site.vera.send("POST", path, {"winner": "A"})).message
    )
    for unknown in ("0" * 32, "*.%3E"):
        answer = await site.vera.send("POST", f"/battles/{unknown}/vote", {"winner": "tie"})
        assert answer.refusal == (404, "not_found")


async def test_a_vote_whose_gateway_died_before_publishing_it_is_published_by_the_next(site, pair):
    class Dying:
        async def publish(self, event):
            raise SystemError

    battle, _ = await begin(site.vera)
    await site.replica.stop()
    battles = await Battles.open(site.yard.state.link, Dying())
    with pytest.raises(SystemError):
        await battles.vote(battle["battle_id"], "vera", "tie")
    assert await site.yard.subjects() == []
    await asyncio.gather(site.start_gateway(), site.start_gateway())
    [event] = await eventually(lambda: site.yard.events("battle.voted"))
    assert (event["battle_id"], event["winner"]) == (battle["battle_id"], "tie")


async def test_a_failed_reply_is_no_battle_and_names_no_model(site, pair):
    pair[0].fault, pair[1].latency = Fault(), 60
    answer = await site.vera.send("POST", "/battles", HELLO)
    assert answer.refusal == (502, "no_battle")
    assert not any(name in answer.text for name in REPLIES)
    await eventually(lambda: not pair[1].in_flight, 20)
    pair[0].fault, pair[1].latency = None, 0
    await begin(site.vera)


async def test_a_model_that_fails_sits_out_while_the_others_battle(site, pair):
    sick = await site.deploy("sick")
    sick.fault = Fault()
    while not sick.requests:
        await begin(site.vera)
    for _ in range(10):
        await begin(site.vera)
    assert len(sick.requests) == 1


async def test_a_vote_reaches_the_leaderboard_through_the_manager(site, pair):
    _, path = await begin(site.vera)
    verdict = await site.vera.post(path, {"winner": "model_a"})
    await site.yard.start("manager")

    async def rated():
        board = await site.vera.get("/leaderboard")
        return all(row["num_battles"] for row in board.values()) and board

    assert list(await eventually(rated, 30)) == [verdict["model_a"], verdict["model_b"]]


async def test_the_leaderboard_is_current_and_can_be_narrowed(site, pair):
    assert list(await site.vera.get("/leaderboard")) == ["alpha", "beta"]
    rating = Rating(celo_rating=1100, celo_interval=(1000, 1200), num_battles=4, num_wins=3)
    await site.yard.state.records.commit("beta", Rated(rating=rating))
    board = await site.vera.get("/leaderboard")
    assert (list(board), board["beta"]["celo_interval"]) == (["beta", "alpha"], [1000, 1200])
    schemas = (await site.nobody.get("/openapi.json"))["components"]["schemas"]
    assert set(board["beta"]) == set(schemas["Standing"]["properties"])
    today = board["alpha"]["timestamp"][:10]
    for query, rows in {
        "limit=1": 1,
        "status=failed": 0,
        "ranking_group=other": 0,
        f"start_date=2001-01-01T10:00:00&end_date={board['beta']['timestamp'][:10]}": 2,
        f"start_date={today}&end_date=": 2,
        "end_date=2001-01-01": 0,
    }.items():
        assert len(await site.vera.get(f"/leaderboard?{query}")) == rows, query


async def test_the_leaderboard_shows_no_path_of_the_server(site):
    record = deployed("local", model_repo="/srv/secret/checkpoint-500", reward_repo="/srv/reward")
    await site.yard.state.records.create(record)
    row = (await site.vera.get("/leaderboard"))["local"]
    assert (row["model_repo"], row["reward_repo"]) == ("private", "private")


async def test_a_thumb_counts_once_and_only_the_owner_reads_its_conversation(site, pair):
    thumb = HELLO | {"conversation_id": "c1", "text": "Meh."}
    await site.vera.post("/feedback/alpha", thumb | {"thumbs_up": True})
    await site.vera.post("/feedback/alpha", thumb | {"thumbs_up": False})
    huge = {"chat_history": [{"sender": "user", "message": "x" * 2**21 + "end"}]}
    counts = await site.bob.post("/feedback/alpha", thumb | huge | {"thumbs_up": True})
    assert counts == {"thumbs_up": 1, "thumbs_down": 1}
    assert await site.bob.get("/feedback/alpha") == counts | {"feedback": {}}
    elsewhere = site.alice.at((await site.start_gateway())[0])
    entries = (await elsewhere.get("/feedback/alpha"))["feedback"].values()
    endings = [(entry["thumbs_up"], entry["messages"][0]["content"][-3:]) for entry in entries]
    assert endings == [(False, "ere"), (True, "end")]
    assert (await elsewhere.get("/leaderboard"))["alpha"]["thumbs_down"] == 1


async def test_an_admin_exports_the_votes(site):
    sides = {"model_a": "alpha", "model_b": "beta", "winner": "tie", "ranking_group": "single"}
    votes = await Votes.open(site.yard.state.link)
    await votes.count(Vote(battle_id="b1", voter="=cmd", time=now(), **sides))
    [row] = csv.DictReader((await site.admin.send("GET", "/votes?format=csv")).text.splitlines())
    assert (row["winner"], row["voter"]) == ("tie", "'=cmd")
    assert json.loads((await site.admin.send("GET", "/votes")).text)["voter"] == "=cmd"
