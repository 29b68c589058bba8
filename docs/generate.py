"""Writes the generated pages and schemas, the chart's too, from the code: `make docs`."""

import json
import runpy
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_jsonable_python

from modelyard.schemas.events import (
    EVENTS,
    BattleVoted,
    Event,
    Request,
    SubmissionCreated,
    SubmissionRejected,
)
from modelyard.schemas.stages import STAGES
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
`serving` is `deployment` or `kserve`. An unknown name in a flag or the file is refused, and an
unknown `MODELYARD_` variable gets a warning. `make docs` writes this page.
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
    for title, names in ({"## General": own} | titled).items():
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


def stages_page() -> str:
    lines = [
        "# Stages",
        "",
        "A record's `stages` lists those that it has reached, each with its `name` and `label`. A",
        "service runs a stage when one of these [events](events.md) comes and the record has the",
        "stage open. `make docs` writes this page from the table in `schemas/stages.py`.",
        "",
        "| Stage | Service | Woken by | Ends with | If it fails |",
        "| --- " * 5 + "|",
    ]
    for name, kind in STAGES.items():
        woken_by = ", ".join(map(_shown, kind.woken_by))
        failure = "The model stays deployed" if kind.evaluation else "The submission fails"
        failure = "It never does: it alerts and goes on" if kind.work == "removes" else failure
        cells = (_shown(name), kind.service, woken_by, _shown(kind.ends_with), failure)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


class _Draft7(GenerateJsonSchema):
    """The dialect that AsyncAPI's tools read."""

    schema_dialect = "http://json-schema.org/draft-07/schema#"

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        written = super().tuple_schema(schema)
        return {"items" if key == "prefixItems" else key: value for key, value in written.items()}

    def field_title_should_be_set(self, _: object) -> bool:
        return False


def event_schema(kind: type[Event]) -> dict[str, Any]:
    schema = kind.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_Draft7)
    fields = schema["properties"]
    for name, field in kind.model_fields.items():
        if field.exclude:
            del fields[name]
    if not issubclass(kind, SubmissionCreated | BattleVoted | SubmissionRejected):
        fields["submission_id"] = fields["submission_id"]["anyOf"][0]  # as parse_event insists
        schema["required"] = ["submission_id", *schema.get("required", [])]
    if definitions := schema.pop("$defs", None):
        schema["definitions"] = definitions
    if not issubclass(kind, Request):
        for definition in (definitions or {}).values():
            definition.pop("additionalProperties", None)  # a later release may add fields
    return {"$schema": _Draft7.schema_dialect, **schema, "title": kind.subject}


def asyncapi_document() -> dict[str, Any]:
    channels, operations = {}, {}
    for kind in EVENTS:
        name = kind.__name__
        message = {"name": kind.subject, "payload": {"$ref": f"schemas/{kind.subject}.json"}}
        channels[name] = {"address": kind.subject, "messages": {name: message}}
        action = "receive" if issubclass(kind, Request) else "send"
        operations[action + name] = {"action": action, "channel": {"$ref": f"#/channels/{name}"}}
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "modelyard",
            "version": str(Event.model_fields["schema_version"].default),
            "description": "The requests that modelyard receives, and the events that it sends.",
        },
        "defaultContentType": "application/json",
        "servers": {
            "bus": {
                "host": "{address}",
                "protocol": "nats",
                "variables": {"address": {"description": "The host and port in `nats_url`."}},
            }
        },
        "channels": channels,
        "operations": operations,
    }


def event_documents() -> dict[str, str]:
    """The text of each, by its path under docs/."""
    documents = {f"schemas/{kind.subject}.json": event_schema(kind) for kind in EVENTS}
    documents["asyncapi.json"] = asyncapi_document()
    return {path: json.dumps(each, indent=2) + "\n" for path, each in documents.items()}


if __name__ == "__main__":
    docs = Path(__file__).parent
    (docs / "schemas").mkdir(exist_ok=True)
    for stale in docs.glob("schemas/*.json"):
        stale.unlink()
    pages = {"settings.md": settings_page(), "stages.md": stages_page()}
    for path, text in (pages | event_documents()).items():
        (docs / path).write_text(text)
    runpy.run_path(str(docs / "values_schema.py"), run_name="__main__")
