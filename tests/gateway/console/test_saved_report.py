import pytest
from playwright.async_api import expect

from modelyard.schemas.comparison import Judging, Sample, Written
from modelyard.schemas.flags import FLAG_WORDS
from modelyard.services.gateway.report_page import report_page
from tests.gateway.browser import MARKUP, press, shows_markup_as_text
from tests.gateway.reports import checkpoint, report, row, sample

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.fixture
def show(page, tmp_path):
    async def show(answer):
        file, asked = tmp_path / "answer.html", []
        file.write_text(report_page(answer), encoding="utf-8")
        page.on("request", lambda sent: sent.url.startswith("data:") or asked.append(sent.url))
        await page.goto(file.as_uri())
        await expect(page.locator(".standings")).to_be_visible()
        assert asked == [file.as_uri()]

    return show


async def middle(point):
    box = await point.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def test_twenty_checkpoints_of_three_runs_are_ranked_plotted_and_read_side_by_side(
    page, show
):
    sound = [
        checkpoint(run, 100 * n, best + abs(n - 3) / 20, 0.7 - n / 50, eval_loss=2.5)
        for run, best in [("pirate", 2.0), ("slow", 2.12)]
        for n in range(1, 9)
    ]
    ruined = [checkpoint("hot", 100 * n, 9 + n, 0.05, flags=("loops",)) for n in (1, 2)]
    rows = sorted([*sound, *ruined, row("base", 2.45, 0.3)], key=lambda each: each.loss)
    rows.append(row("broken", error="It did not deploy."))
    judging = Judging(
        name="http://127.0.0.1:9/v1",
        labelled_by="model",
        pairs=90,
        calls=170,
        cached=10,
        rate_limited=3,
        timeouts=2,
        errors=1,
        unparsable=7,
        steering=4,
        self_agreement=0.8,
        own_votes=12,
        own_agreement=0.75,
        length_bias=0.06,
    )
    samples = [sample(line, rows) for line in range(12, 0, -1)]
    await show(report(rows, samples, judging=judging, notes=("Line 7 was too long.",)))

    await expect(page.locator(".verdict")).to_have_text("Keep pirate/checkpoint-300.")
    await expect(page.locator("tbody .name")).to_have_text([each.label for each in rows])
    await expect(page.locator("thead")).to_contain_text("nats per token")
    figures = ["2.0001.980\N{EN DASH}2.020", "2.500", "64%54%\N{EN DASH}74%"]
    await expect(page.locator(".won .figure")).to_have_text(figures)
    await expect(page.locator("tbody .flaw")).to_have_text([FLAG_WORDS["loops"]] * 2)
    await expect(page.locator("tbody tr").last).to_contain_text("It did not deploy.")
    await expect(page.locator(".notes")).to_have_text("Line 7 was too long.")
    await expect(page.get_by_role("heading", name="The judge")).to_contain_text("model-labelled")
    await expect(page.locator(".trust b")).to_have_text(["90", "80%", "75%", "+6 pts"])
    await expect(page.locator(".counts dd")).to_have_text(["170", "10", "3", "2", "1", "7", "4"])

    loss, wins = page.locator(".plots .card").first, page.locator(".plots .card").last
    await expect(loss.locator(".legend li")).to_have_text(["pirate", "slow", "hot", "base"])
    await expect(loss.locator(".run")).to_have_count(3)
    await expect(loss.locator(".candidate:has(.off) text")).to_have_text(["10.0", "11.0"])
    await expect(wins.locator(".whisker")).to_have_count(18)
    best, late, other = [
        await middle(loss.locator(".candidate", has_text=label).locator("circle").last)
        for label in ("pirate/checkpoint-300", "pirate/checkpoint-800", "slow/checkpoint-300")
    ]
    assert best[1] - late[1] > 100  # on a scale that reached 11 they would be 7 pixels apart
    assert 0 < other[0] - best[0] < 10 < late[0] - best[0]

    first = page.locator(".sample").first.locator(".reply")
    shown = [f"{each.label} on 12" for each in rows[:2]]
    await expect(first).to_have_text([*shown, "Reference 12"])
    await press(page, "Add a column")
    await page.keyboard.press("End")
    await expect(first).to_have_text([*shown, "hot/checkpoint-200 on 12", "Reference 12"])
    await page.get_by_role("button", name="Show more").click()
    await expect(page.locator(".line")).to_have_text([f"Line {n}" for n in range(12, 0, -1)])
    await expect(page.locator(".sample").last.locator(".flaw")).to_have_count(1)


async def test_any_text_stays_text_on_a_phone_and_models_without_steps_are_plotted_by_name(
    page, show
):
    text = f"</script></title></noscript><!--<script>{MARKUP} 海賊 \N{LINE SEPARATOR}{'x' * 300}"
    rows = [
        row("one", 1.0).model_copy(update={"label": text, "flags": (text,)}),
        row("two", 1.1),
        row("ruined", 11.0),
        row("diverged", float("nan"), error=text),
    ]
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "sail"}}]}
    hostile = Sample(
        line=1,
        messages=[call, {"role": "user", "content": text}],
        reference=text,
        replies={"one": Written(text=text, notes=(text,)), "two": Written(text="", refusal=text)},
    )
    await page.set_viewport_size({"width": 360, "height": 740})
    await show(report(rows, [hostile], winner=None, verdict=text, data_name=text, notes=(text,)))

    places = "h1 .verdict .name .flaw .error .notes .label .asked>.said .reply .faint .reference"
    await shows_markup_as_text(page, *places.split(), ".written small")
    assert await page.locator(".reply").first.text_content() == text
    await expect(page.locator(".said pre")).to_contain_text("sail")
    await expect(page.locator(".plots h2")).to_have_text(["Loss by candidate"])
    await expect(page.locator(".strip .off")).to_contain_text("11.000")
    await expect(page.locator(".keep")).to_have_count(0)
