"""The processes of one run: started, started again whenever they die, and found."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess

import psutil

from tests.chaos import forks
from tests.waiting import is_gone

PREDICTOR = "modelyard.services.predictor"
_ports_given = set()


class Processes:
    def __init__(self, folder):
        self.folder, self.logs = folder, folder / "logs"
        for name in ("logs", "armed", "busy", "running", "planted"):
            (folder / name).mkdir()
        for name in ("ended", "blocked"):
            (folder / name).touch()
        os.environ[forks.FOLDER] = str(folder)
        self.own, self._commands, self._is_held = {}, {}, False

    def keep(self, name, command, variables=None):
        self._commands[name] = list(map(str, command)), os.environ | (variables or {})
        self._start(name)

    def drop(self, name):
        if self._commands.pop(name, None):
            (process := self.own.pop(name)).kill()
            process.wait()

    async def close(self):
        for name in list(self._commands):
            self.drop(name)
        await kill_all(self.everyone)

    async def supervise(self):
        while True:
            await asyncio.sleep(0.2)
            for name, process in list(self.own.items()):
                if process.poll() is not None and not self._is_held:
                    self._start(name)

    @contextlib.contextmanager
    def held(self):
        """Nothing is started again meanwhile."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def services(self):
        return [pid for pid, words in forks.running(self.folder).items() if "service" in words]

    def busy(self):
        """The services that are working under a lease."""
        holders = {int(sign.name.partition("-")[0]) for sign in (self.folder / "busy").iterdir()}
        return sorted(holders.intersection(self.services()))

    def predictors(self):
        """The words of each, by its pid."""
        return {
            pid: words for pid, words in forks.running(self.folder).items() if PREDICTOR in words
        }

    def nats_servers(self):
        """Those whose configuration is in this run's folder, whoever has started them."""
        return [
            process.pid
            for process in psutil.process_iter(["cmdline"])
            if (words := process.info["cmdline"] or [""])[0].endswith("nats-server")
            and any(word.startswith(f"{self.folder}/") for word in words)
        ]

    def everyone(self):
        own = (process.pid for process in self.own.values() if process.poll() is None)
        return {*own, *forks.running(self.folder), *self.nats_servers()}

    def _start(self, name):
        command, variables = self._commands[name]
        with (self.logs / f"{name}.log").open("ab") as log:
            self.own[name] = subprocess.Popen(
                command, stdout=log, stderr=log, env=variables, start_new_session=True
            )


def lasting_port():
    """Below the ports of outgoing connections, one of which could take it during a restart."""
    while True:
        port = random.randrange(10_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _ports_given:
                _ports_given.add(port)
                return port


def send(pid, signal_number):
    """To the process and its helpers. Returns whether it was there to get it."""
    with contextlib.suppress(ProcessLookupError):
        if not is_gone(pid):
            os.killpg(pid, signal_number)
            return True
    return False


def kill(pids):
    """All stop before the first dies, so that none can answer another's death."""
    struck = [pid for pid in pids if send(pid, signal.SIGSTOP)]
    for pid in struck:
        send(pid, signal.SIGKILL)
    return struck


async def kill_all(find):
    """Until `find()` has nobody left, since one may be born just as the others die."""
    quiet = 0
    while quiet < 2:
        quiet = 0 if kill(find()) else quiet + 1
        await asyncio.sleep(0.05)
