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
from datetime import UTC, datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY_BYTES = 512 * 2**20


class _Generation(Extension):
    """`{% generation %}` marks the bot's text for training, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> Template:
    """With the options and the few functions that chat templates are written against."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now(UTC).strftime(pattern)
    return environment.from_string(source)


def _answer(request: dict[str, Any]) -> dict[str, str]:
    try:
        text = _compile(request["source"]).render(request["variables"])
    except TemplateSyntaxError as error:
        return {"error": f"has a syntax error on line {error.lineno} ({error.message})"}
    except MemoryError:
        return {"error": f"needs more than {_MEMORY_BYTES // 2**20} MB of memory"}
    except Exception as error:  # noqa: BLE001 - a template can raise anything
        return {"error": f"fails with {type(error).__name__} ({str(error)[:300]})"}
    if len(text) > request["max_characters"]:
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
        answer = _answer(request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
