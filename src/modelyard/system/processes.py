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
from operator import not_
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, Field

# The shell becomes the program once it reads a line. If its parent dies first, it reads none.
_GATE = ("/bin/sh", "-c", 'read go && exec "$@"', "modelyard")
_CLOCK_SLACK_SECONDS = 3
_LOG_END_BYTES = 2**16
_STDERR = 2
_START_TICK_FIELD = 19  # of /proc/PID/stat, counted from the field after the name

_ports_given: deque[int] = deque(maxlen=1000)


class ProcessId(BaseModel, frozen=True):
    """A pid and its start, which together are never another process's."""

    pid: int
    started: float
    """By the wall clock, whose steps move it. Release 0.1.0 kept no more."""
    birth: str | None = Field(default=None, exclude_if=not_)
    """On Linux, the boot and the tick at which it started."""

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid=pid, started=psutil.Process(pid).create_time(), birth=_birth(pid))

    def is_alive(self, log: Path | None = None) -> bool:
        """One that writes to another folder's `log` is that folder's: ours is a copy of it."""
        writes_here = _writes_to(self.pid, log) if log else None
        try:
            process = psutil.Process(self.pid)
            if writes_here is False or process.status() == psutil.STATUS_ZOMBIE:
                return False
            if self.birth:
                return self.birth == _birth(self.pid)
            return writes_here or abs(process.create_time() - self.started) < _CLOCK_SLACK_SECONDS
        except psutil.NoSuchProcess:
            return False

    def end(self, grace_seconds: float, log: Path | None = None) -> bool:
        """End the process and its group, by force after the grace. Blocks. True if they are gone.

        With its `log`, that includes the children that have outlived it.
        """
        members = list(self._members(log))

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

    def _members(self, log: Path | None) -> "Iterator[ProcessId]":
        """Once the leader is gone a stranger's group may have its id, but not its log."""
        leads = self.is_alive(log)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(pid) == self.pid and (leads or (log and _writes_to(pid, log))):
                    yield ProcessId.of(pid)


def end_writers(log: Path, grace_seconds: float) -> bool:
    """End what `spawn` started with this log, when the file with its id has been damaged."""
    groups = set()
    for pid in psutil.pids() if log.exists() else ():
        with contextlib.suppress(OSError):
            if _writes_to(pid, log) and (group := os.getpgid(pid)) == os.getsid(pid):
                groups.add(group)
    ended = [ProcessId(pid=group, started=0).end(grace_seconds, log) for group in groups]
    return all(ended)


def is_of_another_folder(pid: int, log: Path) -> bool:
    return _writes_to(pid, log) is False


def _writes_to(pid: int, log: Path) -> bool | None:
    """False if its errors go to a log of the same name in another folder. None if to neither."""
    with contextlib.suppress(psutil.Error, OSError, StopIteration):
        if psutil.LINUX:
            path = Path(f"/proc/{pid}/fd/{_STDERR}").readlink()
        else:
            path = Path(next(f.path for f in psutil.Process(pid).open_files() if f.fd == _STDERR))
        if path.name.removesuffix(" (deleted)") == log.name and path.parent.exists():
            return log.parent.exists() and path.parent.samefile(log.parent)
    return None


def _birth(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{int(fields[_START_TICK_FIELD])}"
    return None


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
        process = ProcessId.of(child.pid)
        threading.Thread(target=child.wait, daemon=True).start()  # leaves no zombie
        remember(process)
        child.stdin.write(b"go\n")
    return child


def free_port(wanted: int = 0) -> int:
    """Never one of those lately given out, which the system offers again until they are bound."""
    if wanted:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", wanted)):
            _ports_given.append(wanted)
            return wanted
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
