import pytest
from playwright.async_api import expect

from modelyard.schemas.arena import Rating
from modelyard.schemas.profile import LatencyLevel, Profile
from modelyard.schemas.score import Score, UnfitReply
from modelyard.schemas.stages import Rated
from modelyard.state.journal import LogLine
from tests.gateway.browser import MARKUP, PHONE, go, press, say, shows_markup_as_text
from tests.gateway.harness import deployed_record

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_markup_shows_as_text_on_every_page_of_a_phone(page, site):
    for name in ("alpha", "beta"):
        await site.deploy(name, reply=MARKUP, model_name=MARKUP)
    levels = [
        LatencyLevel(batch_size=n, throughput=1, latency_mean=n, latency_p50=n, latency_p90=n + 1)
        for n in (1, 4)
    ]
    unfit = UnfitReply(kind="chat", message="Hi", reply=MARKUP, risk=1, categories=("rude",))
    measured = {
        "profile": Profile(latencies=levels, throughput_3p7s=1, notes=[MARKUP]),
        "family_friendly": Score(score=0.5, interval=(0.1, 0.9), worst=[unfit]),
    }
    record = deployed_record(
        "gamma", "http://127.0.0.1:9", model_name=MARKUP, developer_uid="alice", ranking_group="z"
    )
    bus = site.yard.state
    await bus.records.create(record.model_copy(update=measured))
    rating = Rating(celo_rating=1050, celo_interval=(1010, 1090), num_battles=90, num_wins=5)
    await bus.records.commit("gamma", Rated(rating=rating))
    await bus.journal.write("gamma", LogLine(entry=MARKUP))

    await page.set_viewport_size(PHONE)
    response = await page.goto(site.url)
    assert "default-src 'none'; script-src 'self';" in response.headers["content-security-policy"]
    await page.get_by_label("Key").fill("wrong")
    await press(page, "Sign in")
    await expect(page.get_by_role("alert")).to_contain_text("not known")
    await page.get_by_label("Key").fill(site.alice.key)
    await press(page, "Sign in")
    await shows_markup_as_text(page, ".pool .name", ".point title")
    await expect(page.locator(".pool tbody")).to_contain_text("1010\N{EN DASH}1090")

    await page.locator(".pool .name").click()
    await expect(page.locator("circle.level")).to_have_count(2)
    await shows_markup_as_text(page, "h1", ".log", ".unfit .reply")
    await go(page, "Submissions")
    await shows_markup_as_text(page, ".name")
    await go(page, "Submit")
    await page.get_by_placeholder("org/name").first.fill(MARKUP)
    await press(page, "Submit")
    await shows_markup_as_text(page, "[role=alert]")

    await go(page, "Chat")
    await say(page, MARKUP)
    await shows_markup_as_text(page, ".mine", ".speaker", ".speaker + .bubble")
    await press(page, "Thumb down")
    await expect(page.get_by_label("Thumb down")).to_have_attribute("aria-pressed", "true")
    assert (await site.alice.get("/feedback/alpha"))["thumbs_down"] == 1

    await go(page, "Battle")
    await say(page, "Hello")
    await shows_markup_as_text(page, ".reply")
    await expect(page.locator(".side .name")).to_have_text(["Anonymous"] * 2)
    await press(page, "Tie")
    await shows_markup_as_text(page, ".side .name")
    assert [event["winner"] for event in await site.yard.events("battle.voted")] == ["tie"]
