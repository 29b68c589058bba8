"""The code blocks of the manual, which the tests run as they stand."""

import re

from tests.releases.history import ROOT


def blocks(page, heading, language="sh", source=ROOT):
    """Those between this heading and the next."""
    text = (source / "docs" / page).read_text()
    found, inside = [], False
    for match in re.finditer(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", text, re.MULTILINE | re.DOTALL):
        if match[3]:
            inside = heading in match[3]
        elif inside and match[1] == language:
            found.append(match[2])
    assert found, f"docs/{page} has no {language} block under a heading with {heading!r}."
    return found
