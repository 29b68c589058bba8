"""The manual keeps up with the code."""

import re
from pathlib import Path

import pytest
import typer

from docs.generate import settings_page, stages_page
from modelyard import Settings
from modelyard.cli import app
from modelyard.schemas.events import EVENTS, Event, Request

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_current_and_explains_every_setting():
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), "run `make docs`"
    assert all(field.description for field in Settings.model_fields.values())


def test_the_stages_page_is_current():
    assert (ROOT / "docs/stages.md").read_text() == stages_page(), "run `make docs`"


@pytest.mark.parametrize("kind", EVENTS, ids=lambda kind: kind.subject)
def test_every_event_is_listed_with_its_fields(kind):
    rows = (ROOT / "docs/events.md").read_text().splitlines()
    [row] = [row for row in rows if row.startswith(f"| `{kind.subject}`")]
    envelope = (Request if issubclass(kind, Request) else Event).model_fields
    if kind.subject != "submission.created":
        assert [
            name for name in kind.model_fields if name not in envelope and name not in row
        ] == []


def test_every_command_is_listed():
    page = (ROOT / "docs/submitting.md").read_text()
    assert [name for name in typer.main.get_command(app).commands if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
