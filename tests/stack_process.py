"""The `modelyard` command and its local stack, as a user's shell would run them."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import psutil

from tests.waiting import eventually

COMMAND = [sys.executable, "-m", "modelyard"]


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


class Home:
    """A home folder, with the settings that every command run in it gets."""

    def __init__(self, path, **settings):
        self.path = path
        named = {f"MODELYARD_{k.upper()}": str(v) for k, v in {"home": path, **settings}.items()}
        self.environment = os.environ | named | {"TEST_HOME": str(path)}
        self.up_process = None

    async def run(self, *arguments, stdin="", cwd=None, status=0):
        done = await asyncio.to_thread(
            subprocess.run,
            [*COMMAND, *map(str, arguments)],
            env=self.environment,
            input=stdin,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    def spawn(self, *arguments, **options):
        return subprocess.Popen([*COMMAND, *map(str, arguments)], env=self.environment, **options)

    async def up(self):
        stale = self.endpoints
        self.up_process = self.spawn("up")
        await eventually(
            lambda: self.up_process.poll() is not None or self.endpoints not in (None, stale)
        )
        assert self.up_process.poll() is None

    def down(self):
        self.up_process.terminate()
        return self.up_process.wait(60)

    def close(self):
        if self.up_process is not None:
            self.down()
        for process in self.processes():
            process.kill()

    @property
    def endpoints(self):
        try:
            return json.loads((self.path / "endpoints.json").read_text())
        except FileNotFoundError:
            return None

    def processes(self, word=""):
        """The live processes that descend from this home's commands and have `word` in theirs."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_HOME") == str(self.path)
            and word in " ".join(process.info["cmdline"] or [])
        ]

    def artifacts(self):
        return sorted(self.path.glob("artifacts/*/*"))
