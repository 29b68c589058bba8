"""The index of error codes, read from the places in the source that raise them."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from docs.cures import COMPUTED_CODES, CURES

ROOT = Path(__file__).parent.parent

_INTRODUCTION = """\
# Error codes

An error has a stable `code`, which `--json`, the HTTP API and a record's `error` give. These are
the messages of each, with the cure. A word in capitals stands for a name or a number.

| Kind | A stage that meets it | HTTP status, unless [listed](routes.md#statuses) |
| --- | --- | --- |
| Permanent | Fails at once. | 400 |
| Temporary | Is tried again, up to `max_attempts` times. | 503 |
| Blocked | Waits for the operator, and then goes on by itself. | 503 |
| Busy | Waits its turn. | 429 |
| Delayed | Waits for its pod, until `deploy_timeout_seconds`. | |
"""

_KINDS = {
    "ModelyardError": "a bug",
    "PermanentError": "permanent",
    "TemporaryError": "temporary",
    "BlockedError": "blocked",
    "BusyError": "busy",
}
_OTHER_MAKERS = {"Delay": "delayed", "_refused": "permanent"}
"""What else takes a code and then a message."""
_CHOSEN_KIND = ("kind", "type(error)")
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_CURE = re.compile(
    r"(?:[.:;?…A-Z]|, so|, or|To go on,|should|must|can) (?i:accept|add|ask|call|change|check"
    r"|compare|copy|correct|create|delete|export|free|give|grant|install|keep|leave|let|look|lower"
    r"|make|put|raise|redeploy|renew|repair|resubmit|run|save|see|send|set|spell|start|submit|tear"
    r"|try|upgrade|upload|use|vote|wait)\b"
)
"""A clause that tells the reader to do something."""


@dataclass(frozen=True)
class Site:
    """A place that makes an error. `codes` is empty if they are only known when it runs."""

    place: str
    expression: str
    codes: tuple[str, ...]
    kind: str | None
    messages: tuple[str, ...]


class _Source:
    """The package's syntax trees, and the texts that an expression in them can have."""

    def __init__(self) -> None:
        files = (ROOT / top for top in ("src/modelyard", "services", "schemas"))
        paths = sorted({path.resolve() for top in files for path in top.rglob("*.py")})
        self.trees = {path: ast.parse(path.read_text()) for path in paths}
        self.parents = {
            child: node
            for tree in self.trees.values()
            for node in ast.walk(tree)
            for child in ast.iter_child_nodes(node)
        }
        self.named = defaultdict(list)
        for node, parent in self.parents.items():
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                self.named[node.name].append(node)
            elif isinstance(node, ast.Assign) and isinstance(parent, ast.Module):
                for name, value in _bindings(node):
                    self.named[name].append(value)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node := self.parents.get(node):
            yield node

    def definition(self, name: str, user: ast.AST) -> ast.AST | None:
        """The one in the user's module, or else the only one."""
        *_, module = self.around(user)
        everywhere = self.named.get(name, [])
        found = [each for each in everywhere if module in self.around(each)] or everywhere
        return found[0] if len(found) == 1 else None

    def kind(self, name: str, user: ast.AST) -> str | None:
        if name in _KINDS:
            return _KINDS[name]
        defined = self.definition(name, user)
        if isinstance(defined, ast.ClassDef) and defined.bases:
            return self.kind(ast.unparse(defined.bases[0]), defined)
        return None

    def names_its_own_code(self, name: str, user: ast.AST) -> bool:
        defined = self.definition(name, user)
        body = defined.body if isinstance(defined, ast.ClassDef) else []
        made = [each for each in body if getattr(each, "name", "") == "__init__"]
        return any(each.args.args[1].arg != "code" for each in made if each.args.args[1:])

    def texts(self, node: ast.AST, depth: int = 0) -> list[str]:
        """Each text that it can be, or none if that cannot be told."""
        match node:
            case _ if depth > 5:
                return []
            case ast.Constant(value=str(text)):
                return [text]
            case ast.JoinedStr(values=parts):
                return self._joined(parts, depth)
            case ast.BinOp(op=ast.Add()):
                return self._joined([node.left, node.right], depth)
            case ast.IfExp() | ast.BoolOp():
                ways = node.values if isinstance(node, ast.BoolOp) else [node.body, node.orelse]
                return self._either(ways, depth)
            case ast.Call(func=ast.Attribute(attr="strip" | "rstrip", value=text)):
                return self.texts(text, depth)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                return self._returned(name, node, depth + 1)
            case ast.Attribute(attr=name) if name.startswith("why_"):
                return self._returned(name, node, depth + 1)
            case ast.Name():
                return self._assigned(node, depth + 1)
        return []

    def _either(self, ways: list[ast.expr], depth: int) -> list[str]:
        known = [self.texts(way, depth) for way in ways if ast.unparse(way) != "None"]
        return [text for texts in known for text in texts] if all(known) else []

    def _joined(self, parts: list[ast.expr], depth: int) -> list[str]:
        values = [part.value if isinstance(part, ast.FormattedValue) else part for part in parts]
        choices = [self.texts(value, depth) or [_placeholder(value)] for value in values]
        # Parts that have as many wordings vary together, as a cause and its cure do.
        ways = max(map(len, choices), default=0)
        columns = [
            each if len(each) == ways else (each if len(each) == 1 else ["…"]) * ways
            for each in choices
        ]
        return ["".join(row) for row in zip(*columns, strict=True)]

    def _returned(self, name: str, user: ast.AST, depth: int) -> list[str]:
        defined = self.definition(name, user)
        if not isinstance(defined, _FUNCTIONS):
            return []
        ends = [each for each in ast.walk(defined) if isinstance(each, ast.Return) and each.value]
        found = self._either([end.value for end in ends], depth)
        return [text for text in found if text.count(" ") > 3]

    def _assigned(self, name: ast.Name, depth: int) -> list[str]:
        scope = next((each for each in self.around(name) if isinstance(each, _FUNCTIONS)), None)
        earlier = [
            value
            for node in (ast.walk(scope) if scope else ())
            for target, value in _bindings(node)
            if target == name.id and value.lineno <= name.lineno and name not in ast.walk(value)
        ]
        if earlier:
            latest = max(earlier, key=lambda value: value.lineno)
            builds_on_itself = any(getattr(each, "id", "") == name.id for each in ast.walk(latest))
            return [] if builds_on_itself else self.texts(latest, depth)
        if name.id.isupper():
            defined = self.definition(name.id, name)
            if isinstance(defined, ast.Constant) and isinstance(defined.value, int | float):
                return [f"{defined.value:,}"]
            return self.texts(defined, depth) if defined else []
        return self._passed(name.id, scope, depth) if scope else []

    def _passed(self, parameter: str, function: ast.FunctionDef, depth: int) -> list[str]:
        """What each call in its module passes to a function."""
        names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
        if parameter not in names or function.name == "__init__":
            return []
        *_, module = self.around(function)
        calls = [each for each in ast.walk(module) if _called(each) == function.name]
        given = [dict(zip(names, call.args, strict=False)).get(parameter) for call in calls]
        texts = [self.texts(value, depth) if value else [] for value in given]
        return [each[0] if each else parameter.upper() for each in texts] if any(texts) else []


def _bindings(node: ast.AST) -> list[tuple[str, ast.expr]]:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.NamedExpr(target=ast.Name(id=name)):
            return [(name, node.value)]
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return list(zip(map(ast.unparse, targets), values, strict=False))
    return []


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant | ast.JoinedStr)


def _called(node: ast.AST) -> str | None:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def _placeholder(value: ast.expr) -> str:
    match value:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.strip("_").upper()
    return "…"


@functools.cache
def sites() -> list[Site]:
    source, found = _Source(), []
    for path, tree in source.trees.items():
        for call in ast.walk(tree):
            if (name := _called(call)) is None:
                continue
            arguments = call.args[1:] if name == "_refused" else call.args
            if name == "__init__":
                name = next(n for n in source.around(call) if isinstance(n, ast.ClassDef)).name
            elif source.names_its_own_code(name, call):
                continue
            kind = source.kind(name, call) or _OTHER_MAKERS.get(name)
            if len(arguments) < 2:
                continue
            if not kind and not (ast.unparse(call.func) in _CHOSEN_KIND and _is_text(arguments[0])):
                continue
            codes = source.texts(arguments[0])
            found.append(
                Site(
                    str(path.relative_to(ROOT)),
                    ast.unparse(arguments[0]),
                    tuple(code for code in codes if re.fullmatch("[a-z_0-9]+", code)),
                    kind,
                    tuple(source.texts(arguments[1])),
                )
            )
    return found


def unread() -> set[tuple[str, str]]:
    """Where a code is made that cannot be read here. One that is passed on is not made."""
    return {
        (site.place, site.expression)
        for site in sites()
        if not site.codes and not re.search(r"(^|\.)code$", site.expression)
    }


@dataclass
class Entry:
    kinds: set[str] = field(default_factory=set)
    messages: set[str] = field(default_factory=set)

    @property
    def names_a_cure(self) -> bool:
        return any(map(_CURE.search, self.messages))


def entries() -> dict[str, Entry]:
    found = defaultdict(Entry)
    for site in sites():
        for code in site.codes or COMPUTED_CODES.get(site.expression, ()):
            found[code].kinds |= {site.kind} - {None}
            found[code].messages |= {
                " ".join(text.split())
                for text in site.messages
                if len(re.findall(r"\b[a-z]+\b", text)) > 2
            }
    return dict(sorted(found.items()))


def errors_page() -> str:
    index = entries()
    lines = [_INTRODUCTION, " · ".join(f"[{code}](#{code})" for code in index)]
    for code, entry in index.items():
        kinds = ", ".join(sorted(entry.kinds))
        lines += ["", f"## {code}", *(["", f"*{kinds.capitalize()}.*"] if kinds else [])]
        lines += ["", CURES[code]] if code in CURES else []
        lines += [""] if entry.messages else []
        lines += [f"- {_as_text(message)}" for message in sorted(entry.messages)]
    return "\n".join(lines) + "\n"


def _as_text(message: str) -> str:
    return re.sub(r"(`[^`]*`)|([<*\\\[])", lambda found: found[1] or f"\\{found[2]}", message)
