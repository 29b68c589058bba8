"""Renders a submitted model's Jinja template in a child process, bounded in time and memory."""

import atexit
import contextlib
import json
import queue
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelyard.errors import PermanentError, TemporaryError

_CPU_SECONDS = 2.0


class TemplateFailure(PermanentError):  # noqa: N818
    """A template that gave no text. `cause` continues "The template ..."."""

    cause: str


class TemplateRefusal(TemplateFailure):
    """The template raised an error, which other values might not meet."""


def broken_template(cause: str, kind: type[TemplateFailure] = TemplateFailure) -> PermanentError:
    failure = kind(
        "bad_chat_template",
        f"The model's chat template {cause}. Correct chat_template.jinja (or chat_template in "
        "tokenizer_config.json), or submit the model with a formatter.",
    )
    failure.cause = cause
    return failure


class _Renderer:
    """One child, started at first need. It leaves when its stdin closes, so never outlives us."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, request: bytes) -> dict[str, str]:
        if self._child is None or self._child.poll() is not None:
            self._stop()
            program = Path(__file__).with_name("sandbox_process.py")
            self._child = subprocess.Popen(
                [sys.executable, "-P", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        child = self._child
        assert child.stdin is not None
        assert child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(request)
            child.stdin.flush()
        if (line := child.stdout.readline()).endswith(b"\n"):
            answer: dict[str, str] = json.loads(line)
            return answer
        if child.wait() == -signal.SIGPROF:
            raise broken_template(f"does not finish within {_CPU_SECONDS:g} s")
        raise TemporaryError(
            "template_renderer_died",
            f"The process that renders chat templates ended with status {child.returncode}. "
            "Try again, and check that the machine has memory to spare.",
        )

    def _stop(self) -> None:
        if self._child is not None:
            with contextlib.suppress(BrokenPipeError), self._child:
                self._child.kill()


# Two, so that one endless template holds up no other model. Last in, first out, so that the
# second is started only when it is needed.
_idle: queue.LifoQueue[_Renderer] = queue.LifoQueue()
_idle.put(_Renderer())
_idle.put(_Renderer())


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The template's text for these JSON values. Blocks; may raise TemplateFailure."""
    return _ask({"source": source, "variables": variables})


def variables(source: str) -> set[str]:
    """The names that the template reads. Blocks."""
    return set(_ask({"source": source}).split())


def _ask(request: Mapping[str, Any]) -> str:
    line = json.dumps({**request, "cpu_seconds": _CPU_SECONDS}).encode() + b"\n"
    renderer = _idle.get()
    try:
        answer = renderer.ask(line)
    finally:
        _idle.put(renderer)
    if "refusal" in answer:
        raise broken_template(answer["refusal"], TemplateRefusal)
    if "error" in answer:
        raise broken_template(answer["error"])
    return answer["text"]
