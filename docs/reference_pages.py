"""The pages of the manual that are tables of the code."""

import ast
import enum
import functools
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from prometheus_client.metrics import MetricWrapperBase
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from modelyard.cli import app
from modelyard.schemas.comparison import Comparison, Judging, Row
from modelyard.schemas.events import EVENTS, Event, Request, StageDue, SubmissionCreated
from modelyard.schemas.profile import LatencyLevel, Profile
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams
from modelyard.schemas.record import Record
from modelyard.schemas.score import Score
from modelyard.schemas.stages import STAGES
from modelyard.schemas.stress import StressCheck
from modelyard.schemas.submission import Submission
from modelyard.services.gateway import failures
from modelyard.services.gateway.routes import ROUTES
from modelyard.services.predictor.__main__ import _parser
from modelyard.services.predictor.protocol import CompletionRequest
from modelyard.settings import Settings
from modelyard.settings.sections import OnCluster, Section
from modelyard.worker import metrics

_SETTINGS = """\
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
unknown `MODELYARD_` variable gets a warning."""

_SHAPES = {
    "A submission": Submission,
    "Generation parameters": GenerationParams,
    "A formatter": Formatter,
    "A conversation": Conversation,
    "The record": Record,
    "The stress check": StressCheck,
    "The profile": Profile,
    "A level of the profile": LatencyLevel,
    "The family-friendly score": Score,
    "A comparison": Comparison,
    "A row of a comparison": Row,
    "A comparison's judging": Judging,
    "A request to the predictor": CompletionRequest,
}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def settings_page() -> str:
    sections = [base for base in Settings.__bases__ if issubclass(base, Section)]
    titled = {each.__name__.removesuffix("Settings"): list(each.model_fields) for each in sections}
    inherited = {name for names in titled.values() for name in names}
    own = [name for name in Settings.model_fields if name not in inherited]
    parts = [_SETTINGS]
    for title, names in ({"General": own} | titled).items():
        rows = (_setting(name, Settings.model_fields[name]) for name in names)
        parts += [f"## {title}", _table(("Setting", "Default", "On a cluster", "Meaning"), rows)]
    return _page(*parts)


def _setting(name: str, field: FieldInfo) -> Sequence[str]:
    default = None if field.default_factory else field.default
    cluster = next((mark.default for mark in field.metadata if isinstance(mark, OnCluster)), None)
    return _shown(name), _shown(default), _shown(cluster), field.description or ""


def stages_page() -> str:
    rows = []
    for name, kind in STAGES.items():
        failure = "The model stays deployed" if kind.evaluation else "The submission fails"
        failure = "It never does: it alerts and goes on" if kind.work == "removes" else failure
        failure += " once its files must be loaded" * (name == "remake")
        ending = _shown(kind.ends_with)
        rows.append((_shown(name), kind.service, _listed(kind.woken_by), ending, failure))
    return _page(
        "# Stages",
        "A record's `stages` lists those that it has reached. A service runs a stage when one of\n"
        "these [events](subjects.md) comes and the record has the stage open.",
        _table(("Stage", "Service", "Woken by", "Ends with", "If it fails"), rows),
    )


def commands_page() -> str:
    parts = ["# Commands", "The flags of `modelyard` itself go before the command."]
    for words, command in _commands("modelyard", typer.main.get_command(app)):
        parts += [f"## {words}", inspect.cleandoc(command.help)]
        if command.params:
            parts.append(_table(("Argument", "Default", "Meaning"), map(_flag, command.params)))
    predictor = _parser()
    flags = [
        (_shown(", ".join(each.option_strings) or each.metavar), each.help % vars(each))
        for each in predictor._actions[1:]
    ]
    parts += [f"## {predictor.prog}", predictor.description, _table(("Argument", "Meaning"), flags)]
    return _page(*parts)


def _commands(words: str, command: Any) -> Iterator[tuple[str, Any]]:
    yield words, command
    for name, part in getattr(command, "commands", {}).items():
        yield from _commands(f"{words} {name}", part)


def _flag(each: Any) -> Sequence[str]:
    written = each.metavar or each.name.upper()
    if each.param_type_name == "option":
        written = f"{', '.join(each.opts + each.secondary_opts)} {each.metavar or ''}".strip()
    choices = _choices(each.type_descriptor.annotation)
    return _shown(written), _shown(each.default or None), f"{each.help or ''} {choices}"


def routes_page() -> str:
    rows = [
        (
            _shown(f"{route.methods.replace(' ', ' or ')} {route.path}"),
            route.access,
            _listed(route.hints["query"].model_fields if "query" in route.hints else ()),
            route.handler.__doc__,
        )
        for route in ROUTES
    ]
    by_status = itertools.groupby(sorted(failures._STATUSES, key=_status), _status)
    return _page(
        "# Routes",
        "The routes of the [HTTP API](http-api.md). `/openapi.json` has the fields of each. An\n"
        "admin may call all of them, and `owner` is the developer of the submission in the path.",
        _table(("Route", "Key", "Query", "Does"), rows),
        "## Statuses",
        "Any other [error code](errors.md) has the status of its kind.",
        _table(("Status", "Codes"), ((str(status), _listed(codes)) for status, codes in by_status)),
    )


def _status(code: str) -> int:
    return failures._STATUSES[code]


def subjects_page() -> str:
    head = "Subject", "Fields", "Acted on by", "Meaning"
    requests = [kind for kind in EVENTS if issubclass(kind, Request)]
    return _page(
        "# Subjects",
        "The [events](events.md) on the bus. Each also has the common fields named there.",
        "## Requests, from anyone",
        _table(head, map(_subject, requests)),
        "## From the services",
        _table(head, (_subject(kind) for kind in EVENTS if kind not in requests)),
    )


def _subject(kind: type[Event]) -> Sequence[str]:
    common = (Request if issubclass(kind, Request) else Event).model_fields
    fields = _listed(name for name in kind.model_fields if name not in common)
    return (
        f"[`{kind.subject}`](schemas/{kind.subject}.json)",
        "[A submission's](fields.md#a-submission)" if kind is SubmissionCreated else fields,
        ", ".join(sorted(_actors(kind))),
        kind.__doc__ or "",
    )


def _actors(kind: type[Event]) -> set[str]:
    """The services that have a stage which it wakes, or a reaction to it."""
    woken = (
        it.service for it in STAGES.values() if kind is StageDue or kind.subject in it.woken_by
    )
    modules = Path(__file__).parent.parent.glob("services/*/service.py")
    reaction = re.compile(rf"Reaction\(\s*{kind.__name__}\b")
    return {*woken, *(path.parent.name for path in modules if reaction.search(path.read_text()))}


def metrics_page() -> str:
    rows = sorted(
        (
            _shown(each._name + "_total" * (each._type == "counter")),
            each._type,
            _listed(each._labelnames),
            each._documentation,
        )
        for each in vars(metrics).values()
        if isinstance(each, MetricWrapperBase)
    )
    return _page(
        "# Metrics",
        "Each service has these at [`/metrics`](operating.md#health-and-metrics).",
        _table(("Metric", "Type", "Labels", "Is"), rows),
    )


def fields_page() -> str:
    parts = [
        "# Fields",
        "The fields of what you submit, and of what `--json` and the HTTP API return. Times are\n"
        "in seconds, and what has not been measured is `null`.",
    ]
    for title, shape in _SHAPES.items():
        rows = [_field(shape, name) for name in shape.model_fields if name != "ledger"]
        parts += [f"## {title}", _table(("Field", "Default", "Range", "Meaning"), rows)]
        if shape.model_computed_fields:
            parts.append(f"Derived from those: {_listed(shape.model_computed_fields)}.")
    refused = _listed(CompletionRequest.unhonoured)
    return _page(*parts, f"Refused, unless their value changes nothing: {refused}.")


def _field(shape: type[BaseModel], name: str) -> Sequence[str]:
    field = shape.model_fields[name]
    bounds = [
        f"{sign} {getattr(mark, bound):g}"
        for mark in field.metadata
        for bound, sign in _BOUNDS.items()
        if hasattr(mark, bound)
    ]
    inner = (field.annotation, *typing.get_args(field.annotation))
    links = [f"[{title}](#{_anchor(title)})." for title, each in _SHAPES.items() if each in inner]
    meaning = field.description or _attribute_docstrings(shape).get(name, "")
    plain = not field.is_required() and not isinstance(field.default, BaseModel)
    default = _shown(field.default) if plain else ""
    allowed = ", ".join(bounds) or _choices(field.annotation)
    return _shown(field.alias or name), default, allowed, " ".join([*links, meaning])


@functools.cache
def _attribute_docstrings(shape: type) -> dict[str, str]:
    body = ast.parse(inspect.getsource(shape)).body[0].body
    return {
        field.target.id: after.value.value
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _choices(kind: Any) -> str:
    if isinstance(kind, enum.EnumType):
        return _listed(kind)
    if typing.get_origin(kind) is typing.Literal:
        return _listed(typing.get_args(kind))
    return "".join(map(_choices, typing.get_args(kind)))


def _anchor(title: str) -> str:
    return title.lower().replace("'", "").replace(" ", "-")


def _shown(value: object) -> str:
    plain = to_jsonable_python(value)
    if plain in (None, {}, [], ""):
        return ""
    simple = isinstance(plain, str) and "\n" not in plain
    text = plain if simple else json.dumps(plain).removesuffix(".0")
    return f"`{text}`" if simple or len(text) <= 60 else "built in"


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(_shown, values))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in row)} |"
        for row in (head, ["---"] * len(head), *rows)
    )


def _page(*parts: str) -> str:
    return "\n\n".join(parts) + "\n"
