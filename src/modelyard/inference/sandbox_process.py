"""The child process that renders chat templates: one JSON line in, one JSON line out.

Jinja's sandbox keeps a template away from files and Python objects, but not from an endless
loop or a string of many gigabytes. Only a process can be held to a time and a size.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY_BYTES = 512 * 2**20
_SPARE_CHARACTERS = 200_000


class _Generation(Extension):
    """`{% generation %}` marks the bot's text for training, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _now(format: str) -> str:  # noqa: A002 - templates may pass it by this name
    return datetime.now().strftime(format)  # noqa: DTZ005 - local time, as in transformers


# With the options and the few functions that chat templates are written against.
_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
_JINJA.filters["tojson"] = _to_json
_JINJA.globals.update(raise_exception=_refuse, strftime_now=_now)


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> Template:
    return _JINJA.from_string(source)


def _text(request: dict[str, Any]) -> str:
    if "variables" in request:
        return _compile(request["source"]).render(request["variables"])
    names = _JINJA.parse(request["source"]).find_all(nodes.Name)
    return " ".join({name.name for name in names if name.ctx == "load"})


def _answer(request: dict[str, Any], most_characters: int) -> dict[str, str]:
    try:
        text = _text(request)
    except TemplateSyntaxError as error:
        return {"error": f"has a syntax error on line {error.lineno} ({error.message})"}
    except MemoryError:
        return {"error": f"needs more than {_MEMORY_BYTES // 2**20} MB of memory"}
    except Exception as error:  # noqa: BLE001 - a template can raise anything
        return {"refusal": f"fails with {type(error).__name__} ({str(error)[:300]})"}
    if len(text) > most_characters:
        return {"error": f"writes {len(text):,} characters, far more than it was given"}
    return {"text": text}


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of stdin is the signal to leave
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        request = json.loads(line)
        # SIGPROF ends the process even inside C code, and a busy machine does not hasten it.
        signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])
        answer = _answer(request, _SPARE_CHARACTERS + 8 * len(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
