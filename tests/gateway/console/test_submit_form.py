import asyncio
import re

import pytest
from playwright.async_api import expect

from modelyard.schemas.stages import StageStarted
from modelyard.state.journal import Progress
from tests import records
from tests.gateway.browser import (
    at_both_widths,
    fact,
    is_readable,
    press,
    sign_in,
)
from tests.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def opened(page, site, path="submit"):
    await site.start_intake()
    await sign_in(page, site.alice, path)
    await page.get_by_placeholder("org/name").first.fill("org/a")


async def test_what_is_typed_or_pasted_is_what_is_used_and_the_page_shows_it(page, site):
    await opened(page, site, "submit?open=sampling&open=prompt format")
    await page.get_by_label("Temperature").press_sequentially("0,7")
    await page.get_by_label("Tokens in").fill("1,024")
    await expect(page.get_by_label("Stop words")).to_have_value("\\n")
    await page.get_by_label("Stop words").fill("END\n\\n\\n")
    await page.get_by_label("Use my own templates").check()
    await page.get_by_label("User's message").select_text()
    await page.keyboard.insert_text("<|user|>\r\n{message}\\n\n")
    await press(page, "Submit")
    async for _ in at_both_widths(page):
        await is_readable(fact(page, "Temperature"), "0.7")
        await is_readable(fact(page, "Top k"), "40")
        await is_readable(fact(page, "Stop words"), "END\\n\\n")
    used = await site.yard.state.records.get("org-a_v1")
    assert used.formatter.user_template == "<|user|>\n{message}\n\n"
    given = {"temperature": 0.7, "max_input_tokens": 1024, "stopping_words": ["END", "\n\n"]}
    assert used.submission.generation_params.model_dump(exclude_unset=True) == given

    await page.get_by_role("link", name="Resubmit").click()
    await page.get_by_label("Stop words").clear()
    await press(page, "Resubmit")
    await expect(fact(page, "Stop words")).to_have_text("None")
    again = await site.yard.state.records.get("org-a_v2")
    assert (again.generation_params.stopping_words, again.formatter) == ([], used.formatter)


async def test_a_mistake_is_named_as_the_form_names_it_and_its_field_is_shown(page, site):
    await opened(page, site, "submit?open=sampling")
    alert = page.get_by_role("alert")
    for label, typed, said in [
        ("Temperature", "0.7,1.0", "takes a number, not 0.7,1.0. To try several, put spaces"),
        ("Tokens in", "1 024", "takes a whole number, not 024."),
        ("Top p", "7", "should be less than or equal to 1, not 7."),
        ("Best of", "2 99", "should be less than or equal to 16, not 99."),
    ]:
        box = page.get_by_label(label, exact=True)
        await box.fill(typed)
        await page.get_by_text("Sampling", exact=True).click()
        await page.get_by_role("button", name="Submit").click()
        await expect(alert).to_have_text(re.compile(f"^“{label}” {said}"))
        await expect(box).to_be_focused()
        await box.clear()
    assert await site.yard.events("submission.created") == []
    await press(page, "Sign out")
    await sign_in(page, site.vera, "submissions")
    await expect(alert).to_have_text("You are signed in as a voter, and this is not for voters.")


async def test_a_failures_cure_names_what_the_form_has(page, site):
    cures = {
        'Resubmit with adapter = "merge".': 'Resubmit with “LoRA adapter” = "merge".',
        "Leave adapter out, or turn calibrate off.": "“LoRA adapter” out, or turn “Calibrate” off.",
        "Submit the model with a formatter.": "with your own templates.",
        "Check that the formatter suits the adapter.": "the prompt format suits the adapter.",
    }
    failure = records.failure("quantize").model_copy(update={"message": " ".join(cures)})
    record = records.after(records.pending("broken", developer_uid="alice"), failure)
    await site.yard.state.records.create(record)
    await sign_in(page, site.alice, "submissions/broken")
    for cure in cures.values():
        await expect(page.get_by_role("alert")).to_contain_text(cure)


async def test_a_second_click_while_the_next_page_loads_submits_nothing(page, site):
    await opened(page, site)
    loading, methods = asyncio.Queue(), []
    await page.route("**/me", loading.put, times=1)
    page.on("request", lambda sent: methods.append(sent.method))
    await press(page, "Submit")
    held = await loading.get()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await held.continue_()
    await expect(page.locator("h1")).to_contain_text("pending")
    assert methods.count("POST") == 1


async def test_an_admins_resubmission_is_the_admins_own(page, site):
    await site.start_intake()
    await site.deploy("hers", calibration_data="0" * 64)
    await sign_in(page, site.admin, "submit/hers")
    await expect(page.locator(".lead")).to_contain_text("It will be yours, not alice's.")
    await press(page, "Resubmit")
    await expect(page.locator("h1")).to_have_text("org-model_v1 pending")
    assert await site.alice.get("/models/") == {"hers": "deployed"}


async def test_calibration_is_asked_for_by_a_checkbox_and_shows_its_layers(page, site):
    bus = site.yard.state
    await opened(page, site, "submit?open=serving")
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
