"""Writes the generated pages and schemas, the chart's too, from the code: `make docs`."""

import json
import runpy
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from docs import error_index, reference_pages
from modelyard.schemas.events import (
    EVENTS,
    BattleVoted,
    Event,
    Request,
    SubmissionCreated,
    SubmissionRejected,
)

GENERATED = "*`make docs` writes this page from the code.*"
PAGES = {
    "commands.md": reference_pages.commands_page,
    "errors.md": error_index.errors_page,
    "fields.md": reference_pages.fields_page,
    "metrics.md": reference_pages.metrics_page,
    "routes.md": reference_pages.routes_page,
    "settings.md": reference_pages.settings_page,
    "stages.md": reference_pages.stages_page,
    "subjects.md": reference_pages.subjects_page,
}


def page(name: str) -> str:
    title, _, rest = PAGES[name]().partition("\n\n")
    return f"{title}\n\n{GENERATED}\n\n{rest}"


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
    pages = {name: page(name) for name in PAGES}
    for path, text in (pages | event_documents()).items():
        (docs / path).write_text(text)
    runpy.run_path(str(docs / "values_schema.py"), run_name="__main__")
