"""Child processes that can be found, and ended, by a process that did not start them."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil
from pydantic import BaseModel

# The shell becomes the program once it reads a line. If its parent dies first, it reads none.
_GATE = ("/bin/sh", "-c", 'read go && exec "$@"', "modelyard")
_CLOCK_SLACK_SECONDS = 3

_ports_given: deque[int] = deque(maxlen=1000)


class ProcessId(BaseModel, frozen=True):
    """A pid and its start time, which together are never another process's."""

    pid: int
    started: float

    def is_alive(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.started) < _CLOCK_SLACK_SECONDS
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def end(self, grace_seconds: float) -> bool:
        """End the process and its group, by force after the grace. Blocks. True if it is gone."""
        for signal_number, seconds in ((signal.SIGTERM, grace_seconds), (signal.SIGKILL, 10)):
            if self.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal_number)
            deadline = time.monotonic() + seconds
            while self.is_alive() and time.monotonic() < deadline:
                time.sleep(0.01)
        return not self.is_alive()


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    remember: Callable[[ProcessId], object],
) -> subprocess.Popen[bytes]:
    """Start a program in a session of its own, but only after `remember` has stored its id.

    So no moment exists at which a crash would leave a process that nothing knows of.
    """
    with log.open("ab") as output:
        child = subprocess.Popen(
            [*_GATE, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    assert child.stdin is not None
    with child.stdin:
        started = psutil.Process(child.pid).create_time()
        threading.Thread(target=child.wait, daemon=True).start()  # leaves no zombie
        remember(ProcessId(pid=child.pid, started=started))
        child.stdin.write(b"go\n")
    return child


def free_port() -> int:
    """Never one of those lately given out, which the system offers again until they are bound."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.append(port)
            return port


def last_line(log: Path) -> str:
    """A program's last words."""
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        lines = file.read().decode(errors="replace").strip().splitlines()
        if lines:
            return lines[-1].strip()
    return "It wrote nothing."
