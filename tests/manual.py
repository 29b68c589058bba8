"""The manual's pages, and the commands in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
GUIDES = [ROOT / path for path in re.findall(r"\n- \[.*\]\((docs/.*)\)(?=\n)", README.read_text())]
"""Those that the README lists."""

_PART = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", re.MULTILINE | re.DOTALL)


def headings(page):
    return [found[3] for found in _PART.finditer(page.read_text()) if found[3]]


def blocks(page):
    """The heading, language and text of each block of code."""
    heading = None
    for found in _PART.finditer(page.read_text()):
        if found[3]:
            heading = found[3]
        else:
            yield heading, found[1], found[2]


def shell_lines(language, text):
    """What a reader types into a shell, without comments or output."""
    lines = text.replace("\\\n", "").splitlines()
    if language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    typed = (re.sub(r"(^|\s+)#.*", "", line) for line in lines if language in ("sh", "console"))
    return [line for line in typed if line]
