import re
from datetime import timedelta

import pytest
from playwright.async_api import expect

from modelyard.schemas.events import AdapterUse
from modelyard.schemas.stages import StagePaused, StageStarted, now
from tests import records
from tests.gateway.browser import (
    MARKUP,
    at_both_widths,
    fact,
    go,
    press,
    shows_markup_as_text,
    sign_in,
)
from tests.gateway.harness import shared_record

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_newcomer_finds_the_way_to_a_sweep_and_from_it_to_a_comparison(page, site):
    await site.start_intake()
    await sign_in(page, site.alice, "submissions")
    async for _ in at_both_widths(page):
        topics = ["Sweep", "Compare", "adapters", "run's best checkpoint", "sleep", "costs"]
        await expect(page.locator(".guide h2")).to_contain_text(topics)
    await page.get_by_role("link", name="Sweep a setting").click()
    await page.get_by_placeholder("org/name").first.fill("org/a")
    await page.get_by_label("Temperature").fill("0,7 1.1")
    await press(page, "Submit a sweep of 2")
    names = ["a [temperature=1.1]", "a [temperature=0.7]"]
    await expect(page.locator("tbody .name")).to_have_text(names)

    for step in (100, 200):
        await site.deploy(f"step-{step}", training={"run": "pirate", "step": step})
    await site.deploy("another")
    await go(page, "Submissions")
    await page.get_by_role("link", name="Run pirate").first.click()
    await expect(page.locator("tbody .differs")).to_have_text(["step 200", "step 100"])
    await page.get_by_role("link", name="Compare these").click()
    await expect(page.locator(".candidates :checked")).to_have_count(2)
    await expect(page.get_by_label("another")).not_to_be_checked()


async def test_back_keeps_the_search_and_a_double_click_on_deactivate_only_deactivates(page, site):
    await site.start_intake()
    for name in ("alpha", "beta"):
        await site.deploy(name)
    await sign_in(page, site.alice, "submissions")
    await page.get_by_label("Search").fill("alp")
    await page.get_by_label("Status").select_option("deployed")
    await expect(page.locator("tbody .name")).to_have_text(["alpha"])
    await page.get_by_role("link", name="alpha").click()
    await expect(page.locator("h1")).to_have_text("alpha deployed")
    await page.go_back()
    await expect(page.get_by_label("Search")).to_have_value("alp")
    await expect(page.get_by_label("Status")).to_have_value("deployed")
    await expect(page.locator("tbody .name")).to_have_text(["alpha"])

    names = iter(("alpha", "beta"))
    async for _ in at_both_widths(page):
        await page.goto(f"{site.url}/#/submissions/{(name := next(names))}")
        await expect(page.locator("h1")).to_have_text(f"{name} deployed")
        await press(page, "Deactivate")
        await expect(page.locator("h1")).to_have_text(f"{name} inactive")
        for clicks in (2, 1):  # the second click comes after the page has changed, quick or slow
            await page.mouse.down(click_count=clicks)
            await page.mouse.up(click_count=clicks)
    await press(page, "Redeploy")
    await expect(page.locator("h1")).to_have_text("beta pending")
    assert len(await site.yard.events("submission.redeploy")) == 1


async def test_a_list_follows_its_filters_and_keeps_the_focus_as_it_changes(page, site):
    async def add(name):
        await site.yard.state.records.create(shared_record(name, developer_uid="alice"))

    for name in ("alpha", "beta"):
        await add(name)
    await sign_in(page, site.alice, "submissions?offset=50")
    await press(page, "Show the newest")
    await expect(page.locator("tbody .name")).to_have_count(2)
    await page.get_by_label("Search").fill("org/model")  # which leaves the same rows
    await expect(page.get_by_role("link", name="Compare these")).to_be_visible()

    link = page.get_by_role("link", name="alpha")
    for name, newcomer in {"Leaderboard": "gamma", "Submissions": "delta"}.items():
        await go(page, name)
        await link.focus()
        await add(newcomer)
        await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        await expect(page.get_by_role("link", name=newcomer)).to_be_visible()
        await expect(link).to_be_focused()


async def test_a_wait_is_drawn_where_it_was(page, site):
    start = now() - timedelta(seconds=100)

    def at(seconds, **fields):
        return {"generation": 1, "time": start + timedelta(seconds=seconds)} | fields

    record = records.after(
        records.pending("slow", developer_uid="alice"),
        StageStarted(**at(0, stage="quantize")),
        records.quantized(**at(10)),
        StageStarted(**at(10, stage="deploy")),
        StagePaused(**at(20, stage="deploy", state="waiting", note="No room.")),
        StageStarted(**at(80, stage="deploy")),
        records.ready().model_copy(update=at(100)),
    )
    await site.yard.state.records.create(record)
    await sign_in(page, site.alice, "submissions/slow")
    deploy = page.locator(".timeline li").nth(1)
    await expect(deploy).to_contain_text(re.compile("30.0 s.*waited 1 min"))
    async for _ in at_both_widths(page):
        lane = await deploy.locator(".lane").bounding_box()
        for kind, seconds in {"work": [10, 80], "wait": [20]}.items():
            bars = [await bar.bounding_box() for bar in await deploy.locator(f"i.{kind}").all()]
            starts = [100 * (bar["x"] - lane["x"]) / lane["width"] for bar in bars]
            assert starts == pytest.approx(seconds, abs=2)


async def test_a_reward_model_that_cannot_be_loaded_is_shown_as_not_in_use(page, site, tmp_path):
    await site.deploy("hers", reward_repo=str(tmp_path / "missing"))
    await site.yard.start("scorer")
    await site.yard.state.records.publish(
        records.checked().model_copy(update={"submission_id": "hers"})
    )
    await sign_in(page, site.alice, "submissions/hers")
    await expect(fact(page, "Reward model")).to_contain_text("not in use")
    await expect(page.locator(".notice")).to_contain_text(
        re.compile("cannot be used.*“Reward model”")
    )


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
    await sign_in(page, site.alice, "submissions")
    row = page.get_by_role("row").filter(has_text="Mine")
    await expect(row).to_contain_text(re.compile("asleep.*2 h 0 min"))
    await expect(page.locator(".costs tbody td")).to_have_text(["alice", "2", "2 h 1 min"])

    await row.get_by_role("link", name="Mine").click()
    await expect(page.locator("h1 .asleep")).to_be_visible()
    await expect(fact(page, "Shared with")).to_have_text("two")
    await shows_markup_as_text(page, "dt:text-is('Adapter') + dd")
    await page.get_by_role("link", name="sweep-x").click()
    await expect(page.locator("tbody .name")).to_have_text(["Mine [top_k=1]"])

    await page.goto(f"{site.url}/#/submit/one")
    await page.get_by_text("Serving", exact=True).click()
    await page.get_by_role("combobox", name="LoRA adapter").select_option("attach")
    await page.get_by_label("Preset").select_option("assistant")
    await page.get_by_label("Share no inference service").check()
    await press(page, "Resubmit")
    await expect(page.locator("h1")).to_have_text("Mine pending")
    asked = (await site.yard.state.records.get("org-model_v1")).submission
    assert (asked.adapter, asked.alone, asked.sweep_id) == ("attach", True, None)
    assert asked.preset == "assistant"
