import re

import psutil
import pytest
from playwright.async_api import expect

from modelyard import Settings
from modelyard.services.scorer.fetching import fetch
from tests.gateway.browser import MARKUP, at_both_widths, go, press, say, shows_markup_as_text
from tests.hub_standin import HubStandin
from tests.stack_process import Home
from tests.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")


TOKEN = "hf_opens_the_secret"
BRIEF = {
    "evaluations": '["profile", "score"]',
    "profile_max_concurrency": 1,
    "profile_slo_seconds": 600,
    "score_min_replies": 2,
    "score_max_replies": 2,
    "score_max_unusable": 0.9,
}


@pytest.fixture
def home(tmp_path, nats_program, tiny_llama):
    judge = fetch(Settings().judge_repo, trusted=True).folder
    home = Home(tmp_path / "home", nats_server=nats_program, judge_model=judge, **BRIEF)
    with HubStandin() as hub:
        hub.publish("org/secret", tiny_llama, token=TOKEN)
        home.environment["HF_ENDPOINT"] = hub.url
        yield home
        home.close()


async def test_the_operator_takes_a_private_repo_to_the_leaderboard(page, home, tmp_path):
    output = tmp_path / "up.log"
    with output.open("w") as file:
        home.up_process = home.spawn("up", stdout=file, stderr=file)
    link = await eventually(
        lambda: re.search(r"http\S+/sign-in/\w+", output.read_text()) or home.up_process.poll()
    )
    assert isinstance(link, re.Match), output.read_text()
    endpoints = home.endpoints
    await page.goto(link[0])
    await page.get_by_role("link", name="Submit a model").click()
    await page.get_by_placeholder("org/name").first.fill("org/secret")
    await page.get_by_label("Name", exact=True).fill(MARKUP)
    await page.get_by_text("Sampling", exact=True).click()
    await page.get_by_label("Tokens in").fill("48")
    await page.get_by_label("Tokens out").fill("8")
    await press(page, "Submit")
    await expect(page.get_by_role("alert")).to_contain_text("resubmit with “Hub token” set to")
    await page.get_by_role("link", name="Resubmit").click()
    await page.get_by_label("Hub token").fill(TOKEN)
    await press(page, "Resubmit")
    await expect(page.locator("h1 .pill")).to_have_text("deployed")
    await expect(page.get_by_role("log")).to_contain_text("Passed the stress check")
    await expect(page.locator(".timeline .done .stage")).to_contain_text(
        ["quantize", "deploy", "check"]
    )
    await shows_markup_as_text(page, "h1")
    await expect(page.locator("circle.level").first).to_be_visible()
    await expect(page.locator(".tile", has_text="Family-friendly")).to_contain_text("replies")
    measured = (await home.run("status", "org-secret_v2", "--json")).json
    assert TOKEN not in await page.content() + await page.evaluate("JSON.stringify(localStorage)")

    await page.get_by_role("link", name="Resubmit").click()
    await page.get_by_label("Name", exact=True).fill("Second")
    await page.get_by_label("Hub token").fill(TOKEN)
    await press(page, "Resubmit")
    await expect(page.locator("h1")).to_have_text("Second deployed")
    await expect(page.locator(".facts")).to_contain_text("reused")

    psutil.Process(endpoints["pids"]["gateway"]).kill()
    await expect(page.locator("h2 .pill")).to_have_text("reconnecting")
    await expect(page.locator("h2 .pill")).to_have_text("live")
    await expect(page.get_by_role("log").get_by_text("Admitted")).to_have_count(1)
    assert home.endpoints | {"pids": None} == endpoints | {"pids": None}

    await page.get_by_role("main").get_by_role("link", name="Chat").click()
    await say(page, "Hello")
    await expect(page.locator(".speaker")).to_have_text("Second")
    await go(page, "Battle")
    await say(page, "Hello")
    await press(page, "A is better")
    await shows_markup_as_text(page, ".sides")
    winner = await page.locator(".won .name").inner_text()

    await go(page, "Leaderboard")
    await expect(page.locator(".pool tr", has_text="100% won").locator(".name")).to_have_text(
        winner
    )
    row, score = page.locator(".pool tr", has_text=MARKUP), measured["family_friendly"]
    [level] = measured["latencies"]
    figures = level["throughput"], score["score"], *score["interval"]
    async for _ in at_both_widths(page):
        shown = [float(each) for each in re.findall(r"\d+\.\d\d", await row.inner_text())]
        assert shown == pytest.approx(figures, abs=0.006)
    await page.get_by_role("link", name="Second").click()
    await press(page, "Tear down")
    await press(page, "Tear it down")
    await expect(page.locator("h1 .pill")).to_have_text("torndown")

    key = endpoints["admin_key"]
    me = f"{endpoints['gateway_url']}/me"
    assert (await page.request.get(me, headers={"Authorization": f"Bearer {key}"})).ok
    assert not any(key in log.read_text() for log in [output, *home.path.rglob("*.log")])
    assert home.processes(key) == []
    [server] = home.processes("services.predictor")
    assert key not in str(server.info["environ"])
    await press(page, "Sign out")
    await expect(page.get_by_label("Key")).to_be_visible()
    await page.goto(link[0])
    await expect(page.get_by_role("alert")).to_contain_text("has been used")
