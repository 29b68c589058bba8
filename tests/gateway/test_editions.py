from modelyard.state.feedback import Thumbs
from tests.gateway.harness import HELLO
from tests.manager.test_editions import OTHER_SETTINGS, redeploy
from tests.waiting import eventually


async def test_thumbs_and_open_battles_stay_with_the_settings_that_replied(site):
    for name in ("alpha", "beta"):
        await site.deploy(name)
    thumb = HELLO | {"conversation_id": "same"}
    await site.vera.post("/feedback/alpha", thumb | {"thumbs_up": True})
    battle = await site.vera.post("/battles", HELLO)
    for change in redeploy(2, **OTHER_SETTINGS):
        await site.yard.state.records.commit("alpha", change)

    async def has_no_thumbs():
        return (await site.alice.get("/leaderboard"))["alpha"]["thumbs_up"] == 0

    await eventually(has_no_thumbs)
    counts = await site.vera.post("/feedback/alpha", thumb | {"thumbs_up": False})
    assert counts == {"thumbs_up": 0, "thumbs_down": 1}
    shown = (await site.alice.get("/feedback/alpha"))["feedback"].values()
    assert [entry["thumbs_up"] for entry in shown] == [False]
    kept = (await Thumbs.open(site.yard.state.link)).read()
    assert [feedback.thumbs_up async for _, feedback in kept] == [True, False]
    await site.vera.post(f"/battles/{battle['battle_id']}/vote", {"winner": "tie"})
    [vote] = await site.yard.events("battle.voted")
    assert (vote["generation_a"], vote["generation_b"]) == (1, 1)
