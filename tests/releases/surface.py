"""Describes what the importable modelyard offers. It runs on every release, by 0.1.0's paths."""

import asyncio
import dataclasses
import importlib
import inspect
import os
import re
import sys
import typing
from contextlib import chdir
from types import SimpleNamespace
from unittest import mock

import typer
from aiohttp.test_utils import make_mocked_request
from prometheus_client.metrics import MetricWrapperBase
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from modelyard import Settings

_PROTOCOLS = ("__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def load(module, name):
    return getattr(importlib.import_module(module), name)


def plain(value):
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, re.Pattern):
        return value.pattern
    return to_jsonable_python(value, fallback=lambda each: getattr(each, "__name__", "an object"))


def definition(thing):
    """Of a function, a class or a constant: what a caller counts on."""
    if typing.get_origin(thing) is typing.Literal:
        return {"choices": dict.fromkeys(typing.get_args(thing), True)}
    if inspect.isclass(thing):
        return _class(thing)
    if inspect.isroutine(thing):
        return _function(thing)
    if isinstance(thing, tuple | frozenset):
        return {"choices": {str(plain(each)): True for each in sorted(thing, key=str)}}
    return {"value": plain(thing)} if isinstance(thing, str | int | float | dict) else {}


def _function(function):
    parameters = [
        [each.name, each.kind.name, *([] if each.default is each.empty else [plain(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]
    kinds = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return {"parameters": parameters, "async": any(kind(function) for kind in kinds)}


def _class(kind):
    ours = [each for each in kind.__mro__ if each.__module__.startswith("modelyard")]
    found = {"is a": {each.__name__: True for each in ours[1:] if issubclass(each, Exception)}}
    if issubclass(kind, BaseModel):
        found["required"] = [n for n, field in kind.model_fields.items() if field.is_required()]
        if kind is not Settings:
            found["fields"] = {name: _default(field) for name, field in kind.model_fields.items()}
    elif dataclasses.is_dataclass(kind):
        found["fields"] = {field.name: None for field in dataclasses.fields(kind)}
    for name in sorted({name for each in ours for name in vars(each)}):
        if name in _PROTOCOLS or not (name.startswith("_") or name in dir(BaseModel)):
            found[f".{name}"] = definition(getattr(kind, name))
    return {key: value for key, value in found.items() if value or key[0] in ".r"}


def _default(field):
    if field.is_required():
        return {}
    first, second = (field.get_default(call_default_factory=True) for _ in range(2))
    return plain(first) if first == second and not hasattr(first, "tzinfo") else "made anew"


def commands():
    """Each command, by its words."""
    found = {}

    def visit(words, command):
        found[words] = command
        for name, part in getattr(command, "commands", {}).items():
            visit(f"{words} {name}", part)

    visit("modelyard", typer.main.get_command(load("modelyard.cli", "app")))
    return found


def parsed(command, line):
    """What the command makes of the line: each value by its flag, or by its argument's place."""
    try:
        values = command.make_context("modelyard", line.split()).params
    except typer.Exit as ending:
        return {"exits with": ending.exit_code}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    return {
        name: plain(values[each.name])
        for each in command.params
        for name in ([str(arguments.index(each))] if each in arguments else each.opts)
    }


def parsed_by_predictor(line):
    parser = load("modelyard.services.predictor.__main__", "_parser")()
    return plain(vars(parser.parse_args(line.split())))


def settings_from(**texts):
    """Every setting, where only these have a variable."""
    variables = {f"MODELYARD_{name.upper()}": text for name, text in texts.items()}
    variables["HOME"] = "/home/user"
    with mock.patch.dict(os.environ, variables, clear=True), chdir("/"):  # for relative paths
        settings = Settings.load()
    ignored = texts.keys() - settings.model_fields_set
    return {name: plain(value) for name, value in settings if name not in ignored}


def routes():
    """Each route's access and fields, unless an earlier route now takes its requests."""
    table = load("modelyard.services.gateway.routes", "ROUTES")
    application = load("modelyard.services.gateway.routing", "application")
    router = application(SimpleNamespace(settings=Settings()), table).router
    document = load("modelyard.services.gateway.openapi", "describe")(table)
    found = {}
    for route in table:
        for method in route.methods.split():
            request = make_mocked_request(method, re.sub(r"\{.*?\}", "x", route.path))
            if asyncio.run(router.resolve(request)).route.resource.canonical == route.path:
                operation = document["paths"][route.path][method.lower()]
                found[f"{method} {route.path}"] = {
                    "access": route.access,
                    "query": {each["name"]: True for each in operation.get("parameters", ())},
                    "body": _fields(operation.get("requestBody", {}), document),
                    "reply": _fields(operation["responses"]["200"], document),
                }
    predictor = load("modelyard.services.predictor.server", "Server")("x").application()
    own = predictor.router.routes()
    return found | {f"predictor: {each.method} {each.resource.canonical}": {} for each in own}


def _fields(message, document):
    schema = message.get("content", {}).get("application/json", {}).get("schema", {})
    name = schema.get("$ref", "").rpartition("/")[2]
    schema = document["components"]["schemas"].get(name, schema)
    return dict.fromkeys(schema.get("properties", ()), True)


def _constants():
    ours = [module for name, module in sys.modules.items() if name.startswith("modelyard.")]
    return [pair for module in ours for pair in vars(module).items()]


def subjects():
    """Those of the modules that have been imported."""
    events = {kind.subject for kind in load("modelyard.schemas.events", "EVENTS")}
    others = {value for name, value in _constants() if name.endswith("SUBJECT")}
    ping = load("modelyard.bus.link", "ping_subject")("SERVICE")
    return dict.fromkeys(sorted({*events, *others, ping}), True)


def metrics():
    return {
        each._name: {"type": each._type, "labels": sorted(each._labelnames)}
        for each in vars(importlib.import_module("modelyard.worker.metrics")).values()
        if isinstance(each, MetricWrapperBase)
    }
