import re

import psutil
import pytest
from playwright.async_api import expect

from modelyard.schemas.arena import Rating
from modelyard.schemas.events import AdapterUse
from modelyard.schemas.profile import LatencyLevel, Profile
from modelyard.schemas.score import Score, UnfitReply
from modelyard.schemas.stages import Rated, StageStarted
from modelyard.schemas.stress import StressCheck
from modelyard.state.journal import LogLine, Progress
from tests.gateway.browser import MARKUP, go, press, shows_markup_as_text
from tests.gateway.harness import deployed_record, shared_record
from tests.stack_process import Home
from tests.waiting import eventually


@pytest.fixture
def home(tmp_path, nats_program):
    home = Home(tmp_path / "home", nats_server=nats_program)
    yield home
    home.close()


async def say(page, message):
    await page.get_by_label("Message", exact=True).fill(message)
    await page.keyboard.press("Enter")


async def test_the_operator_follows_the_link_submits_watches_chats_and_votes(
    page, home, tiny_llama, tmp_path
):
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
    await page.get_by_placeholder("org/name").first.fill(str(tiny_llama))
    await page.get_by_label("Name", exact=True).fill(MARKUP)
    await press(page, "Submit")
    await expect(page.locator("h1 .pill")).to_have_text("pending")
    await expect(page.locator("h1 .pill")).to_have_text("deployed")
    await expect(page.get_by_role("log")).to_contain_text("Passed the stress check")
    await expect(page.locator(".timeline .done .stage")).to_have_text(
        ["quantize", "deploy", "check"]
    )
    await shows_markup_as_text(page, "h1")

    await page.get_by_role("link", name="Resubmit").click()
    await page.get_by_label("Name", exact=True).fill("Second")
    await press(page, "Resubmit")
    await expect(page.locator("h1")).to_have_text("Second deployed")
    await expect(page.locator("dl")).to_contain_text("reused")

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

    async def rated():
        rows = (await home.run("leaderboard", "--json")).json
        return all(row["num_battles"] for row in rows)

    await eventually(rated)
    await go(page, "Leaderboard")
    await expect(page.locator(".pool .name").first).to_have_text(winner)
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
    await page.goto(link[0])
    await expect(page.get_by_role("alert")).to_contain_text("has been used")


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
        "family_friendly": Score(score=0.5, worst=[unfit]),
    }
    record = deployed_record(
        "gamma", "http://127.0.0.1:9", model_name=MARKUP, developer_uid="alice", ranking_group="z"
    )
    bus = site.yard.state
    await bus.records.create(record.model_copy(update=measured))
    rating = Rating(celo_rating=1050, celo_interval=(1010, 1090), num_battles=9, num_wins=5)
    await bus.records.commit("gamma", Rated(rating=rating))
    await bus.journal.write("gamma", LogLine(entry=MARKUP))

    await page.set_viewport_size({"width": 360, "height": 740})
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
    await page.keyboard.press("2")
    await shows_markup_as_text(page, ".side .name")
    assert [event["winner"] for event in await site.yard.events("battle.voted")] == ["tie"]

    await site.keys.revoke("alice")
    await page.get_by_role("link", name="Leaderboard").click()
    await expect(page.get_by_role("alert")).to_contain_text("revoked")


async def test_sharing_sleep_adapters_and_costs_are_shown_and_can_be_asked_for(page, site):
    await site.start_intake()
    adapter = AdapterUse(how="merged", why=MARKUP)
    changes = {"adapter": adapter, "device_seconds": 7200}
    hers = {"developer_uid": "alice", "sweep_id": "sweep-x", "model_name": "Mine [top_k=1]"}
    for record in (
        shared_record("one", ("two", "his"), asleep=True, changes=changes, **hers),
        shared_record("two", developer_uid="alice", changes={"device_seconds": 60}),
        shared_record("his", developer_uid="bob", changes={"device_seconds": 600}),
    ):
        await site.yard.state.records.create(record)
    await page.goto(site.url)
    await page.get_by_label("Key").fill(site.alice.key)
    await press(page, "Sign in")
    await go(page, "Submissions")
    row = page.get_by_role("row").filter(has_text="Mine")
    await expect(row).to_contain_text(re.compile("asleep.*2 h 0 min"))
    await expect(page.locator(".costs tbody td")).to_have_text(["alice", "2", "2 h 1 min"])

    await row.get_by_role("link").click()
    await expect(page.locator("h1 .asleep")).to_be_visible()
    await expect(page.locator("dt:text-is('Shared with') + dd")).to_have_text("two")
    await shows_markup_as_text(page, "dt:text-is('Adapter') + dd")
    await page.get_by_role("link", name="sweep-x").click()
    await expect(page.locator("tbody .name")).to_have_text(["Mine [top_k=1]"])

    await page.goto(f"{site.url}/#/submit/one")
    await page.get_by_text("Serving", exact=True).click()
    await page.get_by_label("LoRA adapter").select_option("attach")
    await page.get_by_label("Preset").select_option("assistant")
    await page.get_by_label("Share no inference service").check()
    await press(page, "Resubmit")
    await expect(page.locator("h1")).to_have_text("Mine pending")
    asked = (await site.yard.state.records.get("org-model_v1")).submission
    assert (asked.adapter, asked.alone, asked.sweep_id) == ("attach", True, None)
    assert asked.preset == "assistant"


async def test_calibration_is_asked_for_by_a_checkbox_and_shows_its_layers(page, site):
    await site.start_intake()
    bus = site.yard.state
    await page.goto(site.url)
    await page.get_by_label("Key").fill(site.alice.key)
    await press(page, "Sign in")
    await go(page, "Submit")
    await page.get_by_placeholder("org/name").first.fill("org/a")
    await page.get_by_label("Calibrate").check()
    await press(page, "Submit")
    await expect(page.locator("h2 .pill")).to_have_text("live")
    record = await bus.records.commit("org-a_v1", StageStarted(generation=1, stage="quantize"))
    assert record.submission.calibrate is True
    step = Progress(
        stage="quantize", doing="calibrating", done=3, total=30, unit="layers", seconds_left=240
    )

    async def shown():
        await bus.journal.report("org-a_v1", step)
        timeline = await page.locator(".timeline").inner_text()
        return "calibrating · 3 of 30 layers · about 4 min left" in timeline

    await eventually(shown)
    await page.get_by_role("link", name="Resubmit").click()
    await expect(page.get_by_label("Calibrate")).to_be_checked()
    await page.get_by_label("Calibrate").uncheck()
    await press(page, "Resubmit")
    await expect(page.locator("h1")).to_have_text("org-a_v2 pending")
    assert (await bus.records.get("org-a_v2")).submission.calibrate is False


async def test_a_flagged_model_is_marked_in_both_tables_and_on_its_page(page, site):
    stress = StressCheck(passed=True, gate_seconds=4, flags=("never_ends", MARKUP), notes=[MARKUP])
    for name, changes in {"ruined": {"stress": stress}, "sound": {}}.items():
        record = shared_record(name, developer_uid="alice", changes=changes)
        await site.yard.state.records.create(record)
    await page.goto(site.url)
    await page.get_by_label("Key").fill(site.alice.key)
    await press(page, "Sign in")
    words = ["replies that never end", MARKUP]
    for name in ("Submissions", "Leaderboard"):
        await go(page, name)
        await expect(page.get_by_role("link", name="sound")).to_be_visible()
        await expect(page.locator("td .flags .tag")).to_have_text(words)
    await page.get_by_role("link", name="ruined").click()
    await shows_markup_as_text(page, "dt:text-is('Flags') + dd", "p.notice")
