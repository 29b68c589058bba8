"""Writes settings.md from the settings' own definitions: `make docs`."""

import json
from pathlib import Path

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from modelyard.settings import Settings
from modelyard.settings.sections import OnCluster, Section

INTRODUCTION = """\
# Settings

A setting comes from a flag, else a variable, else a TOML file. The file is `config.toml` in the
home folder, or the one that `--config` names. Lists and tables in a flag or a variable are JSON.

```sh
modelyard -s stress_gate_seconds=10 up
MODELYARD_STRESS_GATE_SECONDS=10 modelyard up
echo 'stress_gate_seconds = 10' >> ~/.modelyard/config.toml
```

Flags go before the command. Put a secret into a variable or the file, since a flag shows in the
process list. The services read their settings when they start. The cluster's defaults apply when
`serving` is `kserve`. `make docs` writes this page.
"""


def settings_page() -> str:
    sections = [base for base in Settings.__bases__ if issubclass(base, Section)]
    titled = {
        f"## {section.__name__.removesuffix('Settings')}": list(section.model_fields)
        for section in sections
    }
    inherited = {name for names in titled.values() for name in names}
    own = [name for name in Settings.model_fields if name not in inherited]
    lines = [INTRODUCTION.rstrip()]
    for title, names in ({"## Folders": own} | titled).items():
        lines += [
            "",
            title,
            "",
            "| Setting | Default | On a cluster | Meaning |",
            "| --- " * 4 + "|",
        ]
        lines += [_row(name, Settings.model_fields[name]) for name in names]
    return "\n".join(lines) + "\n"


def _row(name: str, field: FieldInfo) -> str:
    default = None if field.default_factory else field.default
    cluster = next((mark.default for mark in field.metadata if isinstance(mark, OnCluster)), None)
    meaning = " ".join((field.description or "").split())
    return f"| `{name}` | {_shown(default)} | {_shown(cluster)} | {meaning} |"


def _shown(value: object) -> str:
    plain = to_jsonable_python(value)
    if plain in (None, {}, []):
        return ""
    text = plain if isinstance(plain, str) else json.dumps(plain).removesuffix(".0")
    return f"`{text}`" if len(text) <= 60 else "built in"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(settings_page())
