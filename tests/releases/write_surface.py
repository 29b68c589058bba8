"""Pins what a release offers: `python -m tests.releases.write_surface COMMIT`."""

import ast
import contextlib
import enum
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import typing
from functools import partial
from pathlib import Path

import yaml
from pydantic import BaseModel

import modelyard
from tests.releases import surface
from tests.releases.chart import leaves
from tests.releases.history import ROOT, SURFACES, unpack

_PAGE = "docs/public-surface.md"
_IN_THE_FIRST_MANUAL = (
    "modelyard.prompts.chat:Reply",
    "modelyard.bus.journal:LogLine",
    "modelyard.bus.journal:Progress",
    "modelyard.worker:Job",
)
_TEXTS = ("2", "0.5", "1000", "true", "[]", "{}", '{"a":"b"}', "16MiB", "80GB", "cpu", "a" * 32)
_TEXTS += ("http://127.0.0.1:1", "/dev/null")


def modules(source):
    """Each module, with the names that it defines or declares, but for its logger."""
    found = {}
    for folder, _, files in os.walk(source / "src/modelyard", followlinks=True):
        for file in (Path(folder, name) for name in files if name.endswith(".py")):
            parts = file.relative_to(source / "src").with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            if module != "modelyard.__main__":  # importing it runs the command
                exported = getattr(importlib.import_module(module), "__all__", [])
                names = {*exported, *_defined(ast.parse(file.read_text()).body)} - {"log"}
                found[module] = " ".join(sorted(name for name in names if name[0] != "_"))
    return dict(sorted(found.items()))


def _defined(statements):
    for each in statements:
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield each.name
        elif isinstance(each, ast.Assign | ast.AnnAssign):
            for target in getattr(each, "targets", None) or [each.target]:
                yield from (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
        elif isinstance(each, ast.If):  # such as the other side of TYPE_CHECKING
            yield from _defined(each.orelse)


def declared(source):
    rows = re.findall(r"^\| `(modelyard[\w.]*)` \|(.*)", (source / _PAGE).read_text(), re.MULTILINE)
    return [f"{module}:{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)]


def public(source, names):
    """What the release declares, with its events and the models within. 0.1.0 declared nothing."""
    if not (source / _PAGE).exists():
        broad = [m for m in names if re.fullmatch(r"modelyard(\.errors|\.schemas.*)?", m)]
        return [f"{m}:{name}" for m in broad for name in names[m].split()] + [*_IN_THE_FIRST_MANUAL]
    paths = declared(source)
    kinds = [surface.load(*path.split(":")) for path in paths]
    kinds += surface.load("modelyard.schemas.events", "EVENTS")
    return list(dict.fromkeys([*paths, *(path for kind in kinds for path in _models(kind))]))


def _models(kind):
    parts = typing.get_args(kind)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        yield f"{kind.__module__}:{kind.__name__}"
        parts = [field.annotation for field in kind.model_fields.values()]
    for part in parts:
        yield from _models(part)


def command_lines(command):
    """The shortest line, and then one for each flag, choice and optional argument."""
    least, more = [], []
    for each in command.params:
        choices = _choices(each.type_descriptor.annotation) or ["7"]
        if each.param_type_name == "argument":
            ways = choices
        elif each.is_flag:
            ways = [*each.opts, *each.secondary_opts]
        else:
            ways = [
                f"{flag} {value} " * (1 + each.multiple) for flag in each.opts for value in choices
            ]
        if each.required:
            least.append(ways.pop(0))
        more += ways
    then = ["COMMAND"] if hasattr(command, "commands") else []
    return [" ".join(" ".join([*least, extra, *then]).split()) for extra in ("", *more)]


def _choices(kind):
    if isinstance(kind, enum.EnumType):
        return [each.value for each in kind]
    origin, parts = typing.get_origin(kind), list(typing.get_args(kind))
    if origin is typing.Literal:
        return parts
    return [] if origin is tuple else [choice for part in parts for choice in _choices(part)]


def settings():
    """Each one's defaults, and what it makes of each of its choices, or else of one text."""
    usual, on_cluster = surface.settings_from(), surface.settings_from(serving="kserve")
    found = {}
    for name, field in modelyard.Settings.model_fields.items():
        choices, takes = _choices(field.annotation), {}
        for text in choices or _TEXTS:
            if choices or not takes:
                with contextlib.suppress(modelyard.ModelyardError):
                    takes[text] = surface.settings_from(**{name: text})[name]
        assert takes, f"{name} takes none of _TEXTS. Add one that it takes."
        found[name] = {"default": usual[name], "on a cluster": on_cluster[name], "takes": takes}
    return found


def predictor_lines(parser):
    options = (each for each in parser._actions if each.option_strings and each.nargs != 0)
    ways = (f"{o.option_strings[0]} {value}" for o in options for value in o.choices or ["7"])
    return ["DIR", *(f"DIR {way}" for way in ways)]


def answers(parse, lines):
    """All that the first line gives, and of each other line what differs from that."""
    least = parse(lines[0])
    return {lines[0]: least} | {
        line: {key: value for key, value in parse(line).items() if value != least.get(key)}
        for line in lines[1:]
    }


def describe(source, commit):
    assert Path(modelyard.__file__).is_relative_to(source)
    names = modules(source)
    predictor = surface.load("modelyard.services.predictor.__main__", "_parser")()
    return {
        "commit": commit,
        "modules": names,
        "definitions": {
            path: surface.definition(surface.load(*path.split(":")))
            for path in public(source, names)
        },
        "commands": {
            words: answers(partial(surface.parsed, command), command_lines(command))
            for words, command in surface.commands().items()
        },
        "predictor": answers(surface.parsed_by_predictor, predictor_lines(predictor)),
        "settings": settings(),
        "routes": surface.routes(),
        "subjects": surface.subjects(),
        "metrics": surface.metrics(),
        "chart": leaves(yaml.safe_load((source / "deploy/helm/modelyard/values.yaml").read_text())),
    }


def as_text(pinned):
    """JSON with one entry to a line."""

    def part(entries):
        if not isinstance(entries, dict):
            return json.dumps(entries)
        lines = (json.dumps({k: v}, separators=(",", ":"))[1:-1] for k, v in entries.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    return "{\n" + ",\n".join(f'"{name}": {part(each)}' for name, each in pinned.items()) + "\n}\n"


def main(commit, source=None):
    if source is not None:
        version = tomllib.loads(Path(source, "pyproject.toml").read_text())["project"]["version"]
        (SURFACES / f"{version}.json").write_text(as_text(describe(Path(source), commit)))
        return
    commit = subprocess.check_output(["git", "-C", ROOT, "rev-parse", commit], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        source = unpack(commit, Path(folder))
        again = [sys.executable, "-m", __spec__.name, commit, source]
        variables = {"PYTHONPATH": str(source / "src"), "HOME": folder}
        subprocess.run(again, cwd=ROOT, env=variables, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
