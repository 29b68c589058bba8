"""Describes the routes as an OpenAPI document."""

import re
import typing
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from modelyard.services.gateway.failures import Failure, KServeFailure, is_kserve
from modelyard.services.gateway.routing import Access, Route

_Use = tuple[type[BaseModel], JsonSchemaMode]

_WHO: dict[Access, str] = {
    "anyone": "Needs no key.",
    "any key": "Needs a key of any role.",
    "developer": "Needs a developer's or an admin's key.",
    "owner": "Needs the key of the submission's developer, or an admin's.",
    "admin": "Needs an admin's key.",
}
_SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "developer_key": {"type": "apiKey", "in": "header", "name": "developer_key"},
}


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    uses = [use for route in routes for _, use in _uses(route)]
    references, schemas = models_json_schema(uses, ref_template="#/components/schemas/{model}")
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        shapes = {role: {"schema": references[use]} for role, use in _uses(route)}
        for method in route.methods.lower().split():
            paths.setdefault(route.path, {})[method] = _operation(route, method, shapes)
    return {
        "openapi": "3.1.0",
        "info": {"title": "modelyard", "version": version("modelyard")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _SECURITY},
    }


def _returned(route: Route) -> tuple[Any, ...]:
    return (route.reply, route.hints["return"], *typing.get_args(route.hints["return"]))


def _uses(route: Route) -> Iterator[tuple[str, _Use]]:
    yield "failure", (KServeFailure if is_kserve(route.path) else Failure, "serialization")
    if "body" in route.hints:
        yield "body", (route.hints["body"], "validation")
    for kind in _returned(route):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield "reply", (kind, "serialization")


def _operation(route: Route, method: str, shapes: dict[str, Any]) -> dict[str, Any]:
    content = {"application/json": shapes["reply"]} if "reply" in shapes else {}
    if web.StreamResponse in _returned(route):
        content |= {kind: {"schema": {"type": "string"}} for kind in route.streams}
    operation: dict[str, Any] = {
        "operationId": "_".join([method, *re.findall(r"\w+", route.path)]),
        "tags": [route.handler.__module__.rpartition(".")[2]],
        "summary": route.handler.__doc__,
        "description": _WHO[route.access],
        "security": [] if route.access == "anyone" else [{name: []} for name in _SECURITY],
        "parameters": list(_parameters(route)),
        "responses": {
            "200": {"description": "Done.", "content": content or {"*/*": {}}},
            "default": {
                "description": "Why not.",
                "content": {"application/json": shapes["failure"]},
            },
        },
    }
    if "body" in shapes:
        body = {"required": True, "content": {"application/json": shapes["body"]}}
        operation["requestBody"] = body
    elif method == "put":
        operation["requestBody"] = {"required": True, "content": {"application/octet-stream": {}}}
    return operation


def _parameters(route: Route) -> Iterator[dict[str, Any]]:
    for name in re.findall(r"\{(\w+)\}", route.path):
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
    if "query" in route.hints:
        for name, schema in route.hints["query"].model_json_schema()["properties"].items():
            yield {"name": name, "in": "query", "schema": schema}
