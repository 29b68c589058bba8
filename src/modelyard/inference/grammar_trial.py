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
from concurrent.futures import ThreadPoolExecutor

_CPU_SECONDS = 3
_STACK_BYTES = 2**20  # less than a server's thread has, so what fits here fits there


@functools.lru_cache(maxsize=64)
def danger_in(grammar: str) -> str | None:
    """Why this grammar must not be compiled in a server, if it must not. Blocks."""
    command = [sys.executable, "-P", __file__, str(_CPU_SECONDS)]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, check=False)
    if trial.returncode == -signal.SIGXCPU:
        return "It takes too long to compile. Lower its counts, such as minItems, or shorten it"
    if trial.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "It is nested too deeply to compile. Use fewer levels of $ref"
    trial.check_returncode()
    return None


def danger_in_schema(schema: object) -> str | None:
    """The same for a JSON Schema. vLLM compiles one in the process that serves everybody."""
    return danger_in(json.dumps({"grammars": [{"json_schema": schema}]}))


def _compile(seconds: int) -> None:
    from llguidance import LLMatcher  # only this process needs it

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(LLMatcher.validate_grammar, sys.stdin.buffer.read().decode()).result()


if __name__ == "__main__":
    _compile(int(sys.argv[1]))
