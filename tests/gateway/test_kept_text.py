import json

import pytest

from modelyard.bus.layout import our_streams
from modelyard.bus.streams import Stream
from modelyard.schemas.arena import MOST_TEXT_BYTES
from modelyard.state.battles import Battles
from modelyard.state.preferences import Preferences
from modelyard.state.votes import Votes
from tests.arena.standing import vote
from tests.gateway.harness import ADMIN, HELLO, Site
from tests.stack_process import Home
from tests.waiting import eventually

REPLIES = {"alpha": "Apples.", "beta": "Berries."}
ASKED = [{"role": "user", "content": "Hello there"}]


@pytest.fixture
async def site(yard):
    async with Site(yard, keep_battle_text=True) as site:
        for name, reply in REPLIES.items():
            await site.deploy(name, reply=reply)
        yield site


def said(*turns):
    return {"chat_history": [{"sender": sender, "message": text} for sender, text in turns]}


def reply(text):
    return [{"role": "assistant", "content": text}]


async def prefer(voter, text, body=HELLO):
    battle = await voter.post("/battles", body)
    winner = {battle["reply_a"]: "model_a", battle["reply_b"]: "model_b"}.get(text, "tie")
    await voter.post(f"/battles/{battle['battle_id']}/vote", {"winner": winner})
    return battle


async def exported(site, form):
    """The rows and the notes."""
    lines = (await site.admin.send("GET", f"/votes?format={form}&notes=true")).text.splitlines()
    notes = [line[2:] for line in lines if line.startswith("# ")]
    return [json.loads(line) for line in lines[: len(lines) - len(notes)]], notes


async def holders(site, text):
    """The streams and buckets in which the text stands."""
    link, found = site.yard.state.link, set()
    for name in await our_streams(link):
        async for message in Stream(link, name).read():
            if text.encode() in message.data:
                found.add(name.removeprefix("KV_modelyard_"))
    return found


async def test_without_consent_no_text_of_a_battle_is_stored_and_the_export_says_why(site):
    vera = site.vera.at((await site.start_gateway(keep_battle_text=False))[0])
    assert (await vera.get("/me"))["keeps_text"] is False
    battle = await vera.post("/battles", HELLO)
    assert set(battle) == {"battle_id", "reply_a", "reply_b"}
    assert await holders(site, "Hello there") == set()
    # A replica that keeps text takes the vote, but this voter was not told.
    await site.vera.post(f"/battles/{battle['battle_id']}/vote", {"winner": "model_a"})
    assert await holders(site, "Hello there") | await holders(site, "Apples") == set()
    rows, [note] = await exported(site, "dpo")
    assert rows == []
    assert "keep_battle_text" in note

    thumb = said(("user", "Hi"), ("Bot", "Ho")) | {"memory": "A secret", "thumbs_up": True}
    assert "notes" not in await vera.post("/feedback/alpha", thumb)
    assert await holders(site, "A secret") == set()
    rows, notes = await exported(site, "kto")
    assert (rows, notes[0]) == ([], "Left out thumbs given while keep_battle_text was off: 1.")


async def test_the_voter_is_told_first_and_only_a_vote_moves_text_out_of_the_expiring_bucket(site):
    assert (await site.vera.get("/me"))["keeps_text"] is True
    battle = await site.vera.post("/battles", HELLO)
    assert battle["text_kept"]
    assert "may be used to train" in battle["notes"][0]
    assert await holders(site, "Hello there") == {"battles"}
    for _ in range(2):
        await site.vera.post(f"/battles/{battle['battle_id']}/vote", {"winner": "model_b"})
    assert await holders(site, "Hello there") == {"preferences"}
    assert len(await site.yard.events("battle.voted")) == 1
    [row], notes = await exported(site, "dpo")
    assert (row["prompt"], notes) == (ASKED, [])
    assert (row["chosen"], row["rejected"]) == (reply(battle["reply_b"]), reply(battle["reply_a"]))
    assert [REPLIES[row[f"{side}_model"]] for side in ("rejected", "chosen")] == [
        battle["reply_a"],
        battle["reply_b"],
    ]


async def test_text_whose_gateway_died_after_the_vote_is_kept_by_the_next(site, monkeypatch):
    async def die(*_):
        raise SystemError

    battle = await site.vera.post("/battles", HELLO)
    await site.replica.stop()
    battles = await Battles.open(site.yard.state.link, site.yard.state.records)
    with monkeypatch.context() as patched:
        patched.setattr(Preferences, "keep", die)
        with pytest.raises(SystemError):
            await battles.vote(battle["battle_id"], "vera", "model_a")
    await site.start_gateway(keep_battle_text=False)

    async def moved():
        return await holders(site, "Hello there") == {"preferences"}

    await eventually(moved)
    assert len(await site.yard.events("battle.voted")) == 1


async def test_text_too_long_to_keep_is_said_to_be_and_its_vote_still_counts(site):
    battle = await prefer(site.vera, "Apples.", said(("user", "x" * 2**20)))
    assert "text_kept" not in battle
    cut, unkept = battle["notes"]
    assert "was cut" in cut
    assert "not kept" in unkept
    assert len(await site.yard.events("battle.voted")) == 1
    assert (await exported(site, "dpo"))[0] == []


async def test_a_tool_call_is_kept_as_text_whatever_its_arguments_hold(site):
    arguments = '{"a":' * 220 + '"\\ud800"' + "}" * 220
    called = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    await prefer(
        site.vera, "Apples.", {"messages": [*ASKED, called, {"role": "tool", "content": "7"}]}
    )
    [row], _ = await exported(site, "dpo")
    assert [turn["role"] for turn in row["prompt"]] == ["user", "assistant", "user"]
    assert row["prompt"][1]["content"].startswith('<tool_call>\n{"name": "f"')


async def test_the_command_prints_rows_and_says_what_it_left_out(site, nats_server, tmp_path):
    await site.deploy("twin", reply="Apples.", ranking_group="other")
    long = "é" * (MOST_TEXT_BYTES // 2 - 1000)
    kept = await prefer(site.vera, "Berries.", said(("user", long)))
    await prefer(site.vera, "neither")
    await prefer(site.vera, "Apples.", HELLO | {"models": ["alpha", "twin"]})
    votes = await Votes.open(site.yard.state.link)
    await votes.count(vote("alpha", "beta", "tie"))
    await votes.count(
        vote("alpha", "beta", "tie").model_copy(update={"battle_id": kept["battle_id"]})
    )
    homes = Home(tmp_path, nats_url=nats_server.url), Home(tmp_path, url=site.url, key=ADMIN)
    for home in homes:
        result = await home.run("votes", "--format", "DPO", "--json")
        assert (result.json["prompt"][0]["content"], result.json["chosen_model"]) == (long, "beta")
        assert result.stderr.splitlines() == [
            "Left out ties: 1.",
            "Left out votes on two identical replies: 1.",
            "Left out votes whose text is not kept: 1.",
        ]
    assert (await site.admin.send("GET", "/votes?format=dpo")).text == result.stdout


async def test_a_thumb_is_a_row_on_its_last_reply_in_turns_that_a_template_takes(site):
    persona = {"memory": "A keeper.", "prompt": "At sea.", "bot_name": "Ann", "user_name": "Tom"}
    talk = said(("Ann", "Ahoy"), ("Tom", "Hi"), ("user", "Anyone?"), ("Ann", "Here."))
    for up in (True, False):
        thumb = persona | talk | {"thumbs_up": up, "conversation_id": "one"}
        assert (
            "may be used to train" in (await site.vera.post("/feedback/alpha", thumb))["notes"][0]
        )
    for unfit in ({}, HELLO, said(("Bot", "Ahoy")), said(("user", "Hi"), ("Bot", "x" * 20_000))):
        await site.vera.post("/feedback/beta", unfit | {"thumbs_up": True})
    [row], notes = await exported(site, "kto")
    assert [(turn["role"], turn["content"]) for turn in row.pop("prompt")] == [
        ("system", "A keeper.\n\nAt sea.\n\nYour name is Ann. The user's name is Tom."),
        ("user", ""),
        ("assistant", "Ahoy"),
        ("user", "Hi\n\nAnyone?"),
    ]
    assert row == {"completion": reply("Here."), "label": False, "model": "alpha"}
    assert notes == [
        "Left out thumbs on a conversation that does not end with a reply: 2.",
        "Left out thumbs on a greeting, which answers no message: 1.",
        "Left out thumbs on a reply that was too long to keep whole: 1.",
    ]


async def test_an_admin_deletes_one_voters_text_or_everyones_and_the_counts_stay(site):
    for voter, text in ((site.vera, "From Vera"), (site.bob, "From Bob")):
        battle = await prefer(voter, "Apples.", said(("user", text)))
        await voter.post("/feedback/alpha", said(("user", text)) | {"thumbs_up": True})
    assert (await site.admin.send("POST", "/votes/forget", {})).refusal == (400, "bad_request")
    assert (await site.bob.send("POST", "/votes/forget", {"voter": "vera"})).status == 403
    assert await site.admin.post("/votes/forget", {"voter": "bob"}) == {"votes": 1, "thumbs": 1}
    again = {"winner": "model_a" if battle["reply_a"] == "Apples." else "model_b"}
    await site.bob.post(f"/battles/{battle['battle_id']}/vote", again)
    assert await holders(site, "From Bob") == set()
    assert await holders(site, "From Vera") == {"preferences", "feedback"}
    await site.admin.post("/votes/forget", {"everyone": True})
    assert await holders(site, "From Vera") == set()
    assert (await site.bob.get("/feedback/alpha"))["thumbs_up"] == 2
    assert len(await site.yard.events("battle.voted")) == 2
