"""The local stack's child processes: started, restarted when they die, and ended."""

import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from modelyard.services import NAMES
from modelyard.system.files import write_private
from modelyard.system.processes import ProcessId, end_writers, last_line, spawn

NATS = "nats-server"

_LARGEST_LOG = 16 * 2**20
_LONGEST_PAUSE = 10.0
_STEADY_SECONDS = 10.0


class _Roster(BaseModel):
    """On disk, so that the next stack can end the children of one that was killed."""

    format_version: Literal[1] = 1
    processes: dict[str, ProcessId] = {}


@dataclass
class _Child:
    command: Sequence[str]
    environment: Mapping[str, str]
    process: subprocess.Popen[bytes] = field(init=False)
    started: float = 0
    pause: float = 0
    """The least time between two starts. It grows while the child keeps dying young."""


class Children:
    """Every method blocks, so the event loop calls them in a thread."""

    def __init__(self, home: Path) -> None:
        self._logs = home / "logs"
        self._logs.mkdir(exist_ok=True)
        self._file = home / "children.json"
        self._roster, self._lost_track = _Roster(), False
        try:
            self._roster = _Roster.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError) as error:
            self._lost_track = isinstance(error, ValidationError)
        self._children: dict[str, _Child] = {}

    @property
    def pids(self) -> dict[str, int]:
        return {name: process.pid for name, process in self._roster.processes.items()}

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._children[name] = _Child(command, environment)
        self._spawn(name)

    def dead(self) -> list[str]:
        return [name for name, c in self._children.items() if c.process.returncode is not None]

    def obituary(self, name: str) -> str:
        status = self._children[name].process.returncode
        if status < 0:
            return f"{name} was killed by signal {-status}."
        log = self._log(name)
        return f"{name} ended with status {status}. The last line of {log} is: {last_line(log)}"

    def restart_dead(self) -> list[str]:
        """Start again each dead child whose pause is over. Returns their obituaries."""
        obituaries = []
        for name in self.dead():
            child = self._children[name]
            age = time.monotonic() - child.started
            if age >= child.pause:
                obituaries.append(self.obituary(name))
                steady = age > _STEADY_SECONDS + child.pause
                child.pause = 0 if steady else min(_LONGEST_PAUSE, 2 * child.pause or 0.5)
                self._end(name, 0)
                self._spawn(name)
        return obituaries

    def end(self, grace_seconds: float, *, keep: Collection[str] = ()) -> None:
        """End the children side by side, those that an earlier stack left among them."""
        if self._lost_track:
            self._lost_track = False
            for name in (*NAMES, NATS):
                end_writers(self._log(name), grace_seconds)
        ending = [name for name in self._roster.processes if name not in keep]
        with ThreadPoolExecutor(max_workers=len(ending) or 1) as threads:
            list(threads.map(lambda name: self._end(name, grace_seconds), ending))
        for name in ending:
            self._children.pop(name, None)
            self._remember(name, None)

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _end(self, name: str, grace_seconds: float) -> None:
        self._roster.processes[name].end(grace_seconds, self._log(name))

    def _spawn(self, name: str) -> None:
        child, log = self._children[name], self._log(name)
        if log.exists() and log.stat().st_size > _LARGEST_LOG:
            log.replace(log.with_suffix(".log.1"))
        child.started = time.monotonic()  # first, so that a start that fails has its pause too
        child.process = spawn(child.command, child.environment, log, partial(self._remember, name))

    def _remember(self, name: str, process: ProcessId | None) -> None:
        processes = {other: p for other, p in self._roster.processes.items() if other != name}
        self._roster = _Roster(processes=processes | ({name: process} if process else {}))
        write_private(self._file, self._roster.model_dump_json())
