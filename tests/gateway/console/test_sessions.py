import re
from datetime import timedelta

import pytest
from playwright.async_api import expect

from modelyard import Settings
from modelyard.schemas.stages import now
from modelyard.stack.supervisor import local_stack
from tests.gateway.browser import (
    at_both_widths,
    is_readable,
    press,
    sign_in,
)
from tests.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def stored(page, site):
    return site.caller(await page.evaluate("localStorage.getItem('modelyard.key')"))


async def works(caller):
    return (await caller.send("GET", "/me")).status == 200


@pytest.mark.parametrize("by_link", [False, True])
async def test_signing_out_ends_the_session_in_every_tab_and_no_other_key(page, site, by_link):
    elsewhere = site.caller((await site.alice.post("/sessions"))["key"])
    if by_link:
        await page.goto(await site.keys.sign_in_link(site.url))
        await expect(page.locator(".who")).to_have_text("operator")
    else:
        await sign_in(page, site.alice)
    session, other = await stored(page, site), await page.context.new_page()
    await other.goto(f"{site.url}/#/chat")
    await expect(other.locator("h1")).to_have_text("Chat")
    assert await works(session)
    await press(page, "Sign out")
    for tab in (page, other):
        await expect(tab.locator("h1")).to_have_text("Sign in")
    assert not await works(session)
    assert all([await works(each) for each in (site.alice, site.admin, elsewhere)])


async def test_a_link_and_a_key_that_have_expired_say_so(page, site, monkeypatch):
    jetstream = site.yard.state.link.jetstream
    tickets = await jetstream.stream_info("KV_modelyard_tickets")
    await jetstream.update_stream(tickets.config, max_age=0.2, duplicate_window=0.1)
    link = await site.keys.sign_in_link(site.url)

    async def has_lapsed():
        return not (await jetstream.stream_info(tickets.config.name)).state.messages

    await eventually(has_lapsed)
    await page.goto(link)
    await expect(page.get_by_role("alert")).to_contain_text("has expired")
    await expect(page.get_by_role("alert").locator("code")).to_have_text("modelyard keys link")

    brief = await site.new_key("brief", expires=now() + timedelta(hours=1))
    await sign_in(page, brief, "submit")
    await expect(page.locator("h1")).to_have_text("Submit a model")
    monkeypatch.setattr("modelyard.schemas.keys.now", lambda: now() + timedelta(hours=2))
    await page.get_by_role("link", name="Chat").click()
    await expect(page.get_by_role("alert")).to_contain_text("Your sign-in has ended")
    await page.get_by_label("Key").fill(brief.key)
    await press(page, "Sign in")
    await expect(page.get_by_role("alert")).to_contain_text("This key is expired")

    await sign_in(page, site.alice)
    await expect(page.locator("h1")).to_have_text("Leaderboard")
    await site.keys.revoke("alice")
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await expect(page.get_by_role("alert")).to_contain_text("Your sign-in has ended")


async def test_with_the_gateway_down_no_page_passes_for_live(page, site):
    await site.deploy("alpha")
    await page.clock.install()
    await sign_in(page, site.alice, "chat")
    replica, port = site.replica, int(site.url.rpartition(":")[2])
    for path in ("leaderboard", "submissions", "submissions/alpha"):
        await page.goto(f"{site.url}/#/{path}")
        await expect(page.locator("h1")).to_contain_text(
            re.compile(path.split("/")[-1], re.IGNORECASE)
        )
        await replica.stop()
        await page.clock.fast_forward(10_000)
        async for _ in at_both_widths(page):
            await is_readable(page.locator(".outdated"), "Not live since")
        await expect(page.get_by_text("live", exact=True)).to_be_hidden()
        _, replica = await site.start_gateway(gateway_port=port)

        async def is_live():
            await page.clock.fast_forward(10_000)
            return not await page.locator(".outdated").inner_text()

        await eventually(is_live)


@pytest.mark.usefixtures("nats_program")
async def test_a_bookmark_and_a_sign_in_outlast_a_restart(page, tmp_path):
    settings = Settings(home=tmp_path / "home")
    async with local_stack(settings, ["gateway"]) as stack:
        url, key = stack.endpoints.gateway_url, stack.endpoints.admin_key
        made = await page.request.post(
            f"{url}/keys/link",
            headers={"Authorization": f"Bearer {key}"},
            data={"gateway_url": url},
        )
        await page.goto((await made.json())["sign_in_url"])
        await expect(page.locator("h1")).to_have_text("Leaderboard")
    async with local_stack(settings, ["gateway"]):
        await page.reload()
        await expect(page.locator(".who")).to_have_text("operator")
