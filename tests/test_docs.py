"""The manual keeps up with the code, and stays short enough to read."""

import re

import pytest
import typer

from docs import error_index, generate
from docs.cures import COMPUTED_CODES, CURES
from modelyard import Settings
from modelyard.cli import app
from tests import manual
from tests.manual import GUIDES, PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def words(page):
    return len(page.read_text().split())


def test_the_manual_has_under_25000_words_besides_generated_pages_and_benchmarks():
    written = [page for page in PAGES if page.name not in (*generate.PAGES, "benchmarks.md")]
    assert sum(map(words, written)) < 25_000


def test_each_of_the_six_guides_takes_five_minutes_to_read():
    assert len(GUIDES) >= 6
    assert [page.name for page in GUIDES if words(page) > 5 * 200] == []


@pytest.mark.parametrize("name", generate.PAGES)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == generate.page(name), "run `make docs`"


def test_every_setting_is_explained():
    assert all(field.description for field in Settings.model_fields.values())


def test_every_error_code_has_a_cure():
    index = error_index.entries()
    uncured = {code for code, entry in index.items() if not entry.names_a_cure} - set(CURES)
    assert uncured == set(), "Say in the message what to do, or else in docs/cures.py."
    assert set(CURES) - set(index) == set()
    assert {expression for _, expression in error_index.unread()} == set(COMPUTED_CODES)


def test_the_index_has_every_code_that_a_test_has_met():
    """Tests find codes by running the source, so they check the index's reading of it."""
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    met = set(re.findall(r'(?:\.code|\["code"\]) == "([a-z_]+)"', sources))
    made_up = set(re.findall(r'(?:Error|Delay)\(\s*"(\w+)"|code="(\w+)"', sources))
    assert len(met) > 15
    assert met - {code for pair in made_up for code in pair} <= set(error_index.entries())


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    def anchors(file):
        return [
            re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in manual.headings(file)
        ]

    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(f"{target}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = manual.README.read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_page_that_the_code_names_exists():
    tops = ("src", "services", "schemas", "deploy", "benchmarks", "examples", "tests")
    files = (path for top in tops for path in (ROOT / top).rglob("*.*"))
    texts = (path.read_text() for path in files if path.suffix in (".py", ".yaml", ".txt", ".js"))
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_command_and_flag_that_a_page_shows_exists():
    root, unknown = typer.main.get_command(app), []
    for page in PAGES:
        lines = re.findall(r"`(modelyard [^`]*)`", page.read_text())
        for _, language, text in manual.blocks(page):
            lines += manual.shell_lines(language, text)
        for line in lines:
            if call := re.search(r"(?:^|[(|] ?|-- )modelyard ([^|)]*)", line):
                unknown += [(page.name, word) for word in unknown_words(root, call[1].split())]
    assert unknown == []


def unknown_words(command, given):
    given = iter(given)
    for word in given:
        flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
        if word.startswith("-") and word not in flags:
            yield word
        elif hasattr(command, "commands"):
            if word in flags:
                next(given, None)
            elif word in command.commands:
                command = command.commands[word]
            else:
                yield word
