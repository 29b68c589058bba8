import json
import re

import pytest
from playwright.async_api import expect

from modelyard.schemas import events
from tests import records
from tests.gateway.browser import (
    PHONE,
    at_both_widths,
    fits,
    go,
    is_readable,
    press,
    say,
    sign_in,
)
from tests.gateway.harness import Site
from tests.vllm_standin import Fault

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def twins(site, **params):
    return [
        await site.deploy(name, model_name="Pirate", params={"temperature": heat} | params)
        for name, heat in {"cool": 0.7, "warm": 1.1}.items()
    ]


async def test_typing_casts_no_vote_and_the_reveal_tells_twins_apart(page, site):
    await twins(site)
    await sign_in(page, site.vera, "battle")
    box = page.get_by_label("Message", exact=True)
    await box.fill("Hello")
    await press(page, "Send")
    await expect(page.get_by_role("group", name="Your vote")).to_be_visible()
    await page.keyboard.type("123 more things")
    await page.keyboard.press("Enter")
    await expect(box).to_have_value("123 more things")
    await page.keyboard.press("Escape")
    await page.keyboard.press("3")
    await expect(page.locator(".won .badge")).to_have_text("B")
    await expect(box).to_be_focused()
    [voted] = await site.yard.events("battle.voted")
    assert voted["winner"] == "model_b"
    heats = {"cool": "temperature 0.7", "warm": "temperature 1.1"}
    async for _ in at_both_widths(page):
        for at, side in enumerate(("model_a", "model_b")):
            await is_readable(page.locator(".side .differs").nth(at), heats[voted[side]])
    await go(page, "Chat")
    await expect(page.get_by_role("option")).to_have_text([f"Pirate ({h})" for h in heats.values()])


async def test_the_persona_outlasts_a_new_chat_and_a_reload_but_not_a_sign_out(page, site):
    await twins(site)
    await sign_in(page, site.vera, "chat")
    await page.get_by_text("Persona").click()
    await page.get_by_label("Name").fill("Anne")
    await page.get_by_label("Memory").fill("A keeper of riddles")
    await press(page, "New chat")
    await expect(page.get_by_label("Name")).to_have_value("Anne")
    await page.reload()
    await say(page, "Hello")
    await expect(page.locator(".under pre")).to_contain_text("A keeper of riddles")
    await go(page, "Battle")
    await press(page, "New conversation")
    await expect(page.locator(".persona summary")).to_contain_text("Anne")
    await press(page, "Sign out")
    await sign_in(page, site.bob, "battle")
    await expect(page.locator(".persona summary")).to_have_text("Persona")


async def test_a_cut_prompt_says_so_and_a_failed_reply_can_be_tried_again(page, site):
    server, _ = await twins(site, max_input_tokens=60)
    await sign_in(page, site.vera, "battle")
    await say(page, "and so on " * 100)
    await expect(page.locator(".counted")).to_contain_text("their prompt was cut")

    await go(page, "Chat")
    server.fault = Fault(400)
    await say(page, "and so on " * 100)
    await expect(page.get_by_role("alert")).to_be_visible()
    server.fault = None
    await press(page, "Try again")
    await expect(page.locator(".aside")).to_contain_text("was cut to fit “Tokens in”")
    await expect(page.locator(".bubble")).to_have_text([re.compile("^and so on"), "Good morning."])
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_while_a_model_is_restored_the_advice_is_to_wait(page, site):
    server, _ = await twins(site)
    commit = site.yard.state.records.commit
    await commit("cool", events.ServiceLost(generation=1, endpoint=server.endpoint, reason="Gone."))
    await sign_in(page, site.alice, "submissions/cool")
    await expect(page.locator(".notice")).to_contain_text("is being restored")
    for name in ("Battle", "Chat"):
        await go(page, name)
        await say(page, "Hello")
        await expect(page.get_by_role("alert")).to_contain_text(re.compile(r"restored\. Try again"))
        await expect(page.locator("main")).not_to_contain_text(re.compile("Submit|not deployed"))
    await expect(page.get_by_role("option").first).to_contain_text("being restored")
    await commit("cool", records.ready(endpoint=server.endpoint))
    await site.admin.get("/me")
    await press(page, "Try again")
    await expect(page.locator(".speaker + .bubble")).to_have_text("Good morning.")
    await expect(page.locator("main")).not_to_contain_text("restored")


async def test_a_voter_is_told_names_two_models_and_goes_on_from_messages(page, yard):
    async with Site(yard, keep_battle_text=True) as site:
        for name, group in {"alpha": "single", "beta": "single", "gamma": "other"}.items():
            await site.deploy(name, reply=f"I am {name[::-1]}.", ranking_group=group)
        await page.set_viewport_size(PHONE)
        await sign_in(page, site.vera)
        await go(page, "Chat")
        await expect(page.get_by_role("note")).to_contain_text("give a thumb is kept")
        await go(page, "Battle")
        await expect(page.get_by_role("note")).to_contain_text("vote on is kept")

        await page.get_by_label("Pair").select_option("Two that I name")
        await page.get_by_label("The other model").select_option("gamma")
        await page.get_by_text("Persona").click()
        await page.get_by_label("Earlier messages").fill("[{")
        await say(page, "Go on")
        await expect(page.get_by_role("alert")).to_contain_text("not JSON")
        earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
        await page.get_by_label("Earlier messages").fill(json.dumps(earlier))
        await say(page, "Go on")
        await expect(page.locator(".counted")).to_contain_text(["does not count", "are kept"])
        await expect(page.locator(".side .name")).to_have_text(["Anonymous"] * 2)
        await fits(page)
        chosen = await page.locator(".reply").first.inner_text()
        await page.locator(".reply").first.click()  # which takes the focus from the message box
        await page.keyboard.press("Escape")
        await page.keyboard.press("1")
        await expect(page.get_by_text("Your vote is in")).to_be_visible()

        row = await site.admin.get("/votes?format=dpo")
        assert row["prompt"] == [*earlier, {"role": "user", "content": "Go on"}]
        assert row["chosen"][0]["content"] == chosen
        assert {row["chosen_model"], row["rejected_model"]} == {"alpha", "gamma"}
