"""The published schemas are current and true, and break nothing that a release has promised."""

import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
from jsonschema import Draft7Validator
from pydantic import BaseModel, Field, create_model

from docs.generate import event_documents, event_schema
from modelyard.schemas import events
from modelyard.schemas.events import EVENTS, Request, parse_event
from tests.stored.breaking import breaking_changes
from tests.stored.folders import RELEASES

DOCS = Path(__file__).parent.parent / "docs"
SCHEMAS = {kind.subject: event_schema(kind) for kind in EVENTS}
REQUESTS = {kind.subject for kind in EVENTS if issubclass(kind, Request)}


def test_the_schemas_and_the_asyncapi_document_are_current():
    files = [DOCS / "asyncapi.json", *DOCS.glob("schemas/*")]
    written = {file.relative_to(DOCS).as_posix(): file.read_text() for file in files}
    assert written == event_documents(), "run `make docs`"


def test_the_asyncapi_document_leads_to_a_valid_schema_for_every_subject():
    document = json.loads((DOCS / "asyncapi.json").read_text())
    actions = {}
    for operation in document["operations"].values():
        channel = document["channels"][operation["channel"]["$ref"].removeprefix("#/channels/")]
        [message] = channel["messages"].values()
        schema = json.loads((DOCS / message["payload"]["$ref"]).read_text())
        Draft7Validator.check_schema(schema)
        assert schema["title"] == channel["address"]
        actions[channel["address"]] = operation["action"]
    assert actions == {name: "receive" if name in REQUESTS else "send" for name in SCHEMAS}


@pytest.mark.parametrize(
    ("kind", "body", "valid"),
    [
        (events.SubmissionCreated, {"model_repo": "org/name"}, True),
        (events.SubmissionCreated, {}, False),
        (events.SubmissionCreated, {"model_repo": "org/name", "modle": 1}, False),
        (events.SubmissionCreated, {"model_repo": "a/b", "generation_params": {"top_p": 2}}, False),
        (events.SubmissionTeardown, {"submission_id": "a", "unknown": 1}, True),
        (events.SubmissionTeardown, {"submission_id": "a b"}, False),
        (events.SubmissionTeardown, {"submission_id": None}, False),
        (events.SubmissionTeardown, {}, False),
        (events.StageRetry, {"submission_id": "a", "stage": "score"}, True),
        (events.StageRetry, {"submission_id": "a", "stage": "deploy"}, False),
    ],
)
def test_a_schema_and_the_services_agree_on_a_request(kind, body, valid):
    assert Draft7Validator(SCHEMAS[kind.subject]).is_valid(body) == valid
    if valid:
        parse_event(kind, json.dumps(body).encode())
    else:
        with pytest.raises(ValueError, match=r"\.$|\?$"):
            parse_event(kind, json.dumps(body).encode())


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_no_event_has_changed_in_a_way_that_breaks_a_release(release):
    released = json.loads((release / "events.json").read_text())
    assert released.keys() >= {"submission.created", "model.quantized"}
    assert breaking_changes(released, SCHEMAS, REQUESTS) == []


def test_a_removed_subject_is_a_break():
    fewer = {subject: each for subject, each in SCHEMAS.items() if subject != "service.ready"}
    assert breaking_changes(SCHEMAS, fewer, REQUESTS) == ["service.ready was removed"]
    assert breaking_changes(fewer, SCHEMAS, REQUESTS) == []


def test_a_break_deep_inside_a_real_event_is_found():
    changed = json.loads(json.dumps(SCHEMAS))
    del changed["model.profiled"]["definitions"]["LatencyLevel"]["properties"]["throughput"]
    changed["submission.created"]["definitions"]["GenerationParams"]["properties"]["best_of"] |= {
        "maximum": 8
    }
    assert breaking_changes(SCHEMAS, changed, REQUESTS) == [
        "submission.created.generation_params.best_of has a stricter maximum",
        "model.profiled.profile.latencies[].throughput was removed",
    ]


class Open(BaseModel):
    a: int


class Closed(BaseModel, extra="forbid"):
    a: int


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


def breaks(before, after, parent):
    """Between two versions of an event whose field `f` is defined so, or with None is absent."""
    kinds = [create_model("E", __base__=parent, **({"f": f} if f else {})) for f in (before, after)]
    old, new = ({"e": event_schema(kind)} for kind in kinds)
    return breaking_changes(old, new, {"e"} if issubclass(parent, Request) else set())


@pytest.mark.parametrize("parent", [events.SubmissionRedeploy, events.SubmissionTorndown])
@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (str, None, "e.f was removed"),
        (None, str, "e.f is now required"),
        ((str, ""), str, "e.f is now required"),
        (int, str, "e.f no longer takes integer"),
        (float, int, "e.f no longer takes number"),
        (str | None, str, "e.f no longer takes null"),
        (list[int], list[str], "e.f[] no longer takes integer"),
        (tuple[int, int], tuple[int, str], "e.f[] no longer takes integer"),
        (dict[str, int], dict[str, str], "e.f.* no longer takes integer"),
        (Literal["a", "b"], Literal["a"], "e.f takes fewer values"),
        (str, Literal["a", "b"], "e.f takes fewer values"),
        (bounded(str, max_length=9), bounded(str, max_length=8), "e.f has a stricter maxLength"),
        (int, bounded(int, ge=0), "e.f has a stricter minimum"),
        (bounded(int, ge=0), bounded(int, gt=0), "e.f has a stricter exclusiveMinimum"),
        (str, bounded(str, pattern="^a"), "e.f has a stricter pattern"),
    ],
)
def test_a_planted_break_is_found_in_any_event(before, after, said, parent):
    assert said in breaks(before, after, parent)


def test_a_request_that_starts_to_refuse_unknown_fields_is_a_break():
    assert breaks(Open, Closed, events.SubmissionRedeploy) == ["e.f now refuses unknown fields"]


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (str, str | None, "e.f may now be null"),
        (int, float, "e.f may now be number"),
        (str, (str, ""), "e.f may now be missing"),
    ],
)
def test_a_request_may_be_widened_but_not_what_a_service_sends(before, after, said):
    assert breaks(before, after, events.SubmissionRedeploy) == []
    assert breaks(before, after, events.SubmissionTorndown) == [said]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, (str, "")),
        (Literal["a"], Literal["a", "b"]),
        (bounded(str, max_length=8), bounded(str, max_length=9)),
        (str, bounded(str, description="Now explained.")),
    ],
)
def test_an_addition_is_no_break(before, after):
    assert breaks(before, after, events.SubmissionRedeploy) == []
    assert breaks(before, after, events.SubmissionTorndown) == []
