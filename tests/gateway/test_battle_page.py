import json

from playwright.async_api import expect

from tests.gateway.browser import go, sign_in
from tests.gateway.harness import Site
from tests.gateway.test_console import say


async def test_a_voter_is_told_names_two_models_and_goes_on_from_messages(page, yard):
    async with Site(yard, keep_battle_text=True) as site:
        for name, group in {"alpha": "single", "beta": "single", "gamma": "other"}.items():
            await site.deploy(name, reply=f"I am {name[::-1]}.", ranking_group=group)
        await page.set_viewport_size({"width": 360, "height": 740})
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
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        chosen = await page.locator(".reply").first.inner_text()
        await page.keyboard.press("1")
        await expect(page.get_by_text("Your vote is in")).to_be_visible()

        row = await site.admin.get("/votes?format=dpo")
        assert row["prompt"] == [*earlier, {"role": "user", "content": "Go on"}]
        assert row["chosen"][0]["content"] == chosen
        assert {row["chosen_model"], row["rejected_model"]} == {"alpha", "gamma"}
