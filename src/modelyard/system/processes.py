"""Child processes that can be found, and ended, by a process that did not start them."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil
from pydantic import BaseModel

# The shell becomes the program once it reads a line. If its parent dies first, it reads none.
_GATE = ("/bin/sh", "-c", 'read go && exec "$@"', "modelyard")
_CLOCK_SLACK_SECONDS = 3
_LOG_END_BYTES = 2**16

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

    def end(self, grace_seconds: float, log: Path | None = None) -> bool:
        """End the process and its group, by force after the grace. Blocks. True if they are gone.

        With its `log`, that includes the children that have outlived it.
        """
        members = {self, *(self._children(log) if log else ())}

        def remain() -> bool:
            return any(member.is_alive() for member in members)

        for signal_number, seconds in ((signal.SIGTERM, grace_seconds), (signal.SIGKILL, 10)):
            if remain():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal_number)
            deadline = time.monotonic() + seconds
            while remain() and time.monotonic() < deadline:
                time.sleep(0.01)
        return not remain()

    def _children(self, log: Path) -> "Iterator[ProcessId]":
        """Once the leader is gone a stranger's group may have its id, but not its log."""
        path = str(log.resolve())
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if pid != self.pid and os.getpgid(pid) == self.pid:
                    process = psutil.Process(pid)
                    if self.is_alive() or any(file.path == path for file in process.open_files()):
                        yield ProcessId(pid=pid, started=process.create_time())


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


def log_end(log: Path) -> str:
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_END_BYTES))
        return file.read().decode(errors="replace")
    return ""


def last_line(log: Path) -> str:
    """A program's last words."""
    lines = log_end(log).strip().splitlines()
    return lines[-1].strip() if lines else "It wrote nothing."
