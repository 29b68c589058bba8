import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from modelyard.schemas.comparison import ComparisonRequest, Judging, Row, Step, Written
from modelyard.schemas.examples import Example
from modelyard.state.comparisons import Comparisons, OpenBallot, Setups
from tests.gateway.browser import MARKUP, go, press, shows_markup_as_text, sign_in

pytestmark = pytest.mark.asyncio(loop_scope="session")

REPLIES = {"alpha": "Good morning, and welcome aboard.", "beta": "No, I would rather not say."}


@pytest_asyncio.fixture(loop_scope="session")
async def site(site):
    for top_k, (name, reply) in enumerate(REPLIES.items(), 1):  # or they would share their replies
        await site.deploy(name, reply=reply, params={"top_k": top_k}, model_name=f"{name} {MARKUP}")
    return site


class Staged:
    """A comparison of alice's that no scorer works on, so that the test says how far it is."""

    @classmethod
    async def start(cls, site):
        self = cls()
        self._comparisons = await Comparisons.open(site.yard.state)
        asked = [{"role": "user", "content": MARKUP}]
        request = ComparisonRequest(
            submission_ids=list(REPLIES),
            examples=[Example(line=line, messages=asked) for line in (1, 2)],
            data_name=MARKUP,
        )
        comparison = await self._comparisons.start(request, developer="alice")
        self.id = comparison.comparison_id
        findings = self._comparisons.findings(comparison)
        for name, reply in REPLIES.items():
            for number in (0, 1):
                await findings.keep_reply(name, number, Written(text=f"{reply} {MARKUP}"))
        return self

    async def show(self, **fields):
        await self._comparisons.change(self.id, lambda entry: entry.showing(**fields))

    async def open_ballots(self, judged=None, **fields):
        sides = {"first": "alpha", "second": "beta", "judged": judged}
        fields["ballots"] = tuple(OpenBallot(ballot_id=f"b{n}", number=n, **sides) for n in (0, 1))
        fields["setups"] = {name: Setups(losses=name, replies=name) for name in REPLIES}
        await self._comparisons.change(self.id, lambda entry: entry.but(**fields))


async def test_a_comparison_is_started_voted_on_blind_to_its_end_and_saved(page, site, tmp_path):
    await site.yard.start("scorer")
    await sign_in(page, site.alice, "comparisons")
    await page.get_by_role("link", name="Compare", exact=True).click()
    await page.get_by_label("alpha").check()
    await press(page, "Start")
    await expect(page.get_by_role("alert")).to_contain_text("two or more")
    await page.get_by_label("beta").check()
    await shows_markup_as_text(page, ".candidates")
    await press(page, "Start")

    first, verdict, votes = page.locator(".side .reply").first, page.locator(".verdict"), 0
    while True:
        counted = page.get_by_role("status").filter(has_text=re.compile(f"^{votes} vote"))
        ballot = page.locator(".voting", has=counted).locator(".sides")
        await expect(ballot.or_(verdict)).to_be_visible()
        if await verdict.count():
            break
        assert not re.search("alpha|beta", await page.content())
        await page.keyboard.press("1" if await first.text_content() == REPLIES["beta"] else "3")
        votes += 1

    await expect(page.locator(".won .name")).to_contain_text("beta")
    await expect(page.locator(".trust b").first).to_have_text(str(votes))
    await expect(page.locator("main")).not_to_contain_text("model-labelled")
    answer = await page.locator(".answer").inner_text()
    async with page.expect_download() as saving:
        await press(page, "Save as HTML")
    file = tmp_path / (download := await saving.value).suggested_filename
    await download.save_as(file)
    sentence = await verdict.inner_text()
    await go(page, "Comparisons")
    await expect(page.locator("tbody .name")).to_have_text([sentence])

    await page.goto(file.as_uri())
    await expect(page.locator(".answer")).to_have_text(answer, use_inner_text=True)


async def test_progress_is_live_the_voter_is_told_and_may_stop_or_cancel_on_a_phone(page, site):
    staged = await Staged.start(site)
    await staged.show(status="running", progress=Step(doing=MARKUP, done=3, total=8))
    await page.set_viewport_size({"width": 360, "height": 740})
    await sign_in(page, site.alice, f"comparisons/{staged.id}")
    await expect(page.get_by_role("progressbar")).to_have_attribute("value", "3")
    await shows_markup_as_text(page, "h1", ".working")

    await staged.open_ballots(keeps_text=True)
    await staged.show(status="voting", progress=None)
    await shows_markup_as_text(page, ".question", ".side .reply")
    await expect(page.get_by_role("note")).to_contain_text("train models")
    await page.get_by_role("button", name="Tie").dblclick(delay=100)
    await expect(page.get_by_role("status")).to_contain_text("1 vote so far")
    await page.keyboard.press("0")
    await expect(page.locator("h1 .pill")).to_have_text("queued")
    await expect(page.locator(".sides")).to_have_count(0)
    assert (await site.alice.get(f"/comparisons/{staged.id}/ballot"))["votes"] == 1

    await press(page, "Cancel")
    await expect(page.locator(".answer .notice")).to_contain_text("cancelled")
    await shows_markup_as_text(page, "tbody .name", ".sample .reply")
    await go(page, "Comparisons")
    await shows_markup_as_text(page, "tbody .name")
    assert (await site.bob.send("GET", f"/comparisons/{staged.id}/report.html")).status == 403


async def test_an_answer_that_came_while_the_gateway_was_away_is_not_marked_as_old(page, site):
    staged = await Staged.start(site)
    await sign_in(page, site.alice, f"comparisons/{staged.id}")
    await expect(page.get_by_role("progressbar")).to_be_visible()
    await page.route("**/comparisons/*", lambda route: route.abort())
    await expect(page.locator(".outdated")).to_contain_text("Not live since")
    error = "Resubmit with fewer max_input_tokens."
    row = Row(submission_id="alpha", model_repo="org/model", label="alpha", error=error)
    await staged.show(status="done", verdict="None could be measured.", rows=(row,))
    await page.unroute_all()
    await expect(page.locator(".error")).to_have_text("Resubmit with fewer “Tokens in”.")
    await expect(page.locator(".outdated")).to_be_empty()


async def test_the_owner_checks_a_model_judge_with_the_answer_out_of_sight(page, site):
    staged = await Staged.start(site)
    await staged.open_ballots(judged=1.0)
    judging = Judging(name="org/reward", labelled_by="model", pairs=2)
    await staged.show(status="done", verdict="Keep alpha.", winner="alpha", judging=judging)
    await sign_in(page, site.alice, f"comparisons/{staged.id}")
    agreement = page.locator(".tile", has_text="Agrees with you")
    for votes, key, share in [(0, "1", "100%"), (1, "3", "50%")]:
        await press(page, "Check the judge yourself")
        await expect(page.get_by_role("status")).to_contain_text(f"{votes} vote")
        assert "alpha" not in await page.content()
        await expect(page.get_by_role("note")).to_have_count(0)
        await page.keyboard.press(key)
        if not votes:
            await expect(page.get_by_role("status")).to_contain_text("1 vote")
            await press(page, "Enough")
        await expect(agreement).to_contain_text(share)
    await expect(page.get_by_role("main").get_by_role("button")).to_have_text(["Save as HTML"])
