"""Compiles a grammar in a process of its own, since some crash llguidance or occupy it for minutes.

That process runs this file by its path, and so imports nothing of modelyard.
"""

import functools
import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_CPU_SECONDS = 3
_MEMORY_BYTES = 512 * 2**20
_LONGEST_REMEMBERED = 256 * 1024
_LONGEST_FAULT = 500
_STACK_BYTES = 2**20  # less than a server's thread has, so what fits here fits there


def danger_in(grammar: str) -> str | None:
    """Why this grammar must not be compiled in a server, if it must not. Blocks."""
    return _tried((grammar,))[1]


def first_fault(schemas: Mapping[str, Mapping[str, Any]]) -> tuple[str, str] | None:
    """The name of the first JSON Schema that no engine should be given, and why. Blocks."""
    grammars = tuple(json.dumps({"grammars": [{"json_schema": it}]}) for it in schemas.values())
    faults, danger = _tried(grammars) if grammars else ([], None)
    found = zip(schemas, [*faults, danger], strict=False)
    return next(((name, fault[:_LONGEST_FAULT]) for name, fault in found if fault), None)


def _tried(grammars: tuple[str, ...]) -> tuple[list[str], str | None]:
    is_small = sum(map(len, grammars)) <= _LONGEST_REMEMBERED
    return (_remembered if is_small else _trial)(grammars)


def _trial(grammars: tuple[str, ...]) -> tuple[list[str], str | None]:
    """What llguidance says of each, as far as it came, and what then became of it."""
    command = [sys.executable, "-P", __file__, str(_CPU_SECONDS), str(_MEMORY_BYTES)]
    given = json.dumps(grammars).encode()
    trial = subprocess.run(command, input=given, capture_output=True, check=False)
    faults = list(map(json.loads, trial.stdout.splitlines()))
    if trial.returncode == -signal.SIGXCPU:
        return faults, "It takes too long to compile. Shorten it, or lower counts such as minItems"
    if b"memory allocation of" in trial.stderr:  # Rust's last words
        return faults, "It takes too much memory to compile. Shorten it, or lower its counts"
    if trial.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return faults, "It is nested too deeply to compile. Use fewer levels of $ref"
    trial.check_returncode()
    return faults, None


_remembered = functools.lru_cache(maxsize=64)(_trial)


def _compile(seconds: int, memory: int) -> None:
    from llguidance import LLMatcher  # only this process needs it

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for grammar in json.load(sys.stdin.buffer):
            fault = thread.submit(LLMatcher.validate_grammar, grammar).result()
            sys.stdout.write(f"{json.dumps(fault)}\n")
            sys.stdout.flush()


if __name__ == "__main__":
    _compile(*map(int, sys.argv[1:]))
