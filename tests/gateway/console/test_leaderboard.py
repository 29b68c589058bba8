import re

import pytest
from playwright.async_api import expect

from modelyard.schemas import events
from modelyard.schemas.score import Score, UnfitReply
from modelyard.schemas.stress import StressCheck
from modelyard.state.votes import Votes
from tests import records
from tests.arena.standing import rating, vote
from tests.gateway.browser import (
    MARKUP,
    at_both_widths,
    go,
    is_readable,
    shows_markup_as_text,
    sign_in,
)
from tests.gateway.harness import shared_record
from tests.stack_process import Home

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def voted(site, a, b, wins, losses):
    votes, before = await Votes.open(site.yard.state.link), await site.yard.state.records.get(a)
    for winner in ["model_a"] * wins + ["model_b"] * losses:
        await votes.count(vote(a, b, winner))
    await site.yard.until(
        a, lambda now: now.num_battles == (before.num_battles or 0) + wins + losses
    )


async def test_a_newcomers_one_win_leaves_it_provisional_and_the_others_where_they_were(
    page, site, nats_server, tmp_path
):
    for name, heat in {"cool": 0.7, "warm": 1.1}.items():
        await site.deploy(name, model_name="Pirate", params={"temperature": heat})
    await site.deploy("new", model_repo="org/other")
    await site.yard.start("manager", retirement_risk=0, repair_seconds=60)
    await voted(site, "cool", "warm", 45, 15)
    await site.yard.until("warm", lambda record: record.num_battles == 60)
    await sign_in(page, site.admin)
    figures = page.locator("td.rating")
    await expect(figures).to_have_count(2)

    async def shown():
        return [int(n) for n in re.findall(r"\d+", " ".join(await figures.all_inner_texts()))[:6]]

    before = await shown()
    await voted(site, "new", "cool", 1, 0)
    warm = await site.yard.until("warm", lambda record: record.rating.steady)
    await site.yard.until("cool", lambda record: record.num_battles == 61)
    await page.reload()
    await expect(page.locator("tbody tr")).to_contain_text(["0.7", "1.1", "Provisional", "new"])
    assert await shown() == pytest.approx(before, abs=4)
    low, high = warm.celo_interval
    assert high - low > 2.5 * (before[5] - before[4])
    assert (await site.admin.get("/leaderboard"))["new"]["rank"] == 1

    verdict = (
        "Keep Pirate (temperature 0.7). It is ahead of Pirate (temperature 1.1). "
        "It is too early to say of new."
    )
    async for _ in at_both_widths(page):
        await is_readable(page.locator(".verdict"), verdict)
        await is_readable(page.locator(".won .differs"), "temperature 0.7")
        await is_readable(page.locator(".differs").last, "temperature 1.1")
    printed = (await Home(tmp_path, nats_url=nats_server.url).run("leaderboard")).stdout
    *lines, _, last = printed.splitlines()[1:]
    assert [line.split()[:2] for line in lines[:3]] == [
        ["1", "cool"],
        ["2", "warm"],
        ["--", "provisional:"],
    ]
    assert last == verdict
    assert "{}  {} to {}".format(*await shown()) in re.sub(" {2,}", "  ", lines[0])


async def test_the_retired_say_why_the_failed_wait_to_be_asked_for_and_scores_show_their_doubt(
    page, site
):
    unfit = UnfitReply(kind="chat", message="Hi", reply="Oh no", risk=0.9, categories=("cruelty",))
    score = Score(score=0.75, interval=(0.53, 0.9), count=24, worst=[unfit])
    why = "It lost 70 of 100 battles against the models that stay, which is beyond all bad luck."
    for name, points in {"first": 1050, "second": 1030, "third": 900, "gone": 800}.items():
        changes = {"rating": rating(points), "family_friendly": score}
        await site.deploy(name, changes=changes)
    bus = site.yard.state
    await bus.records.commit("gone", events.SubmissionDeactivate(reason=why, sequence=1))
    await bus.records.commit("gone", events.SubmissionTeardown(reason="It was idle.", sequence=2))
    await bus.records.commit("gone", events.SubmissionTorndown(generation=1))
    broken = records.pending("broken", developer_uid="alice")
    await bus.records.create(records.after(broken, records.failure("quantize")))

    await sign_in(page, site.alice)
    await expect(page.locator(".verdict")).to_have_text(
        "first and second cannot be told apart yet. third is behind."
    )
    await expect(page.locator("tbody .name")).to_have_text(["first", "second", "third", "gone"])
    async for _ in at_both_widths(page):
        await is_readable(page.locator(".why"), why)
        assert "0.53\N{EN DASH}0.90" in await page.locator("tbody tr").first.inner_text()
    await page.get_by_label("Show failed").check()
    await expect(page.locator(".unrated .name")).to_have_text("broken")

    await page.get_by_role("link", name="first").click()
    await expect(page.locator(".tile", has_text="Family")).to_contain_text("0.53\N{EN DASH}0.90")
    async for _ in at_both_widths(page):
        await is_readable(page.locator(".unfit .reply"), "Oh no")
    await expect(page.locator(".unfit")).to_contain_text("flagged 6 of 24")
    await page.go_back()
    await expect(page.get_by_label("Show failed")).to_be_checked()


async def test_a_flagged_model_is_marked_in_both_tables_and_on_its_page(page, site):
    stress = StressCheck(passed=True, gate_seconds=4, flags=("never_ends", MARKUP), notes=[MARKUP])
    for name, changes in {"ruined": {"stress": stress}, "sound": {}}.items():
        record = shared_record(name, developer_uid="alice", changes=changes)
        await site.yard.state.records.create(record)
    await sign_in(page, site.alice)
    words = ["replies that never end", MARKUP]
    for name in ("Submissions", "Leaderboard"):
        await go(page, name)
        await expect(page.get_by_role("link", name="sound")).to_be_visible()
        await expect(page.locator("td .flags .tag")).to_have_text(words)
    await page.get_by_role("link", name="ruined").click()
    await shows_markup_as_text(page, "dt:text-is('Flags') + dd", "p.notice")
