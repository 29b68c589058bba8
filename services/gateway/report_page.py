"""A comparison's answer as one HTML file, which carries the console's own scripts and styles."""

import base64
import hashlib
import html
import json
import re
from pathlib import PurePath

from modelyard.schemas.comparison import Report
from modelyard.services.gateway.console_files import FILES, TYPES

_ENTRY = "report-file.js"
_IMPORT = re.compile(r'(?<=from ")\./([\w-]+\.js)(?=";)')
_STYLE_SHEET = re.compile(r'href="console/([\w-]+\.css)"')


def report_page(report: Report) -> str:
    """The page opens from disk, and its policy allows no request. Save it as UTF-8."""
    styles = "".join(FILES[name] for name in _STYLE_SHEET.findall(FILES["index.html"]))
    modules = json.dumps({"imports": _modules(_ENTRY)})
    start = f'import "{_ENTRY}";'
    policy = (
        f"default-src 'none'; script-src data: {_hash(modules)} {_hash(start)}; "
        f"style-src {_hash(styles)}; img-src data:; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    data = report.model_dump_json().replace("<", r"\u003c")  # so that no text ends its element
    comparison = report.comparison
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Comparison on {html.escape(comparison.data_name)} · modelyard</title>
<link rel="icon" href="{_data_url("logo.svg", FILES["logo.svg"])}">
<style>{styles}</style>
<script type="importmap">{modules}</script>
<script type="module">{start}</script>
</head>
<body>
<main class="saved"><noscript>
<h1>{html.escape(comparison.verdict or comparison.error or comparison.status)}</h1>
<p>The table, the plots and the replies need JavaScript.</p>
</noscript></main>
<script type="application/json" id="report">{data}</script>
</body>
</html>
"""


def _modules(name: str) -> dict[str, str]:
    """A module and all that it imports. A data URL has no folder, so they go by bare names."""
    modules = {name: _data_url(name, _IMPORT.sub(r"\1", FILES[name]))}
    for imported in _IMPORT.findall(FILES[name]):
        modules |= _modules(imported)
    return modules


def _data_url(name: str, text: str) -> str:
    return f"data:{TYPES[PurePath(name).suffix]};base64,{base64.b64encode(text.encode()).decode()}"


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
