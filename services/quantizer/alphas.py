"""Finds a module's alpha in a LoRA's `alpha_pattern`, whose keys are a stranger's regexes."""

import contextlib
import json
import re
import subprocess
import sys
import weakref
from typing import Any

from modelyard.schemas.checkpoint_files import ADAPTER_CONFIG
from modelyard.services.quantizer.adapters import bad_adapter

CPU_SECONDS = 5

_FEW = 256
_NAME = re.compile(r"\^?\w++(?:\\?\.\w++)*+")
_MATCHER = r"""
import json, re, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
regexes = [(at, re.compile(rf"(.*\.)?({key})")) for at, key in json.loads(input())]
for name in map(json.loads, sys.stdin):
    print(next(([at] for at, regex in regexes if regex.fullmatch(name)), []), flush=True)
"""


def endings(name: str) -> list[str]:
    """The dotted name, and all that follows each of its dots."""
    return [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]


class AlphaPatterns:
    """As in PEFT, the first key that matches counts. Blocks.

    A child process does the matching, since a regex can hold an interpreter for ever. Where a
    program has listed every module, the keys that are plain names are looked up instead.
    """

    def __init__(self, alphas: dict[str, Any]) -> None:
        self._alphas = list(alphas.values())
        self._names: dict[str, int] = {}
        regexes = []
        for place, key in enumerate(alphas):
            if len(alphas) > _FEW and _NAME.fullmatch(key):
                self._names.setdefault(key.replace("\\", ""), place)
            else:
                regexes.append((place, key))
        self._matcher = _Matcher(regexes) if regexes else None

    def of(self, module: str, usual: Any) -> Any:
        places = [self._names[it] for it in (f"^{module}", *endings(module)) if it in self._names]
        places += self._matcher.first(module) if self._matcher else []
        return self._alphas[min(places)] if places else usual


class _Matcher:
    def __init__(self, regexes: list[tuple[int, str]]) -> None:
        command = [sys.executable, "-ISWignore", "-c", _MATCHER, str(CPU_SECONDS)]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        self._end = weakref.finalize(self, self._child.communicate)
        self._send(regexes)

    def first(self, module: str) -> list[int]:
        """The place of the first regex that matches, if any does."""
        assert self._child.stdout is not None
        self._send(module)
        if answer := self._child.stdout.readline():
            return list(json.loads(answer))
        _, said = self._end() or (b"", b"")
        last = said.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last.split(": ", 1)[-1][:200] or f"it takes over {CPU_SECONDS} s to match"
        raise bad_adapter(
            f"The alpha_pattern of {ADAPTER_CONFIG} cannot be used: {cause}. Give the modules' "
            "names, or simpler regular expressions."
        )

    def _send(self, value: object) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # its last words say why
            self._child.stdin.write(f"{json.dumps(value)}\n".encode())
            self._child.stdin.flush()
