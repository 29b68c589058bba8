"""The world of one machine: predictor processes, and artifacts on a disk that can fill up."""

import asyncio
import contextlib
import errno
import json
import os
import subprocess

import psutil

from modelyard.serving.process import end_all


def predictors_under(folder):
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "modelyard.services.predictor" in (words := process.info["cmdline"] or [])
        and any(word.startswith(str(folder)) for word in words)
    ]


class OneMachine:
    def __init__(self, folder, own_mounts):
        self._home = folder / "home"
        self._home.mkdir()
        self._own_mounts = own_mounts
        self._disk = asyncio.Lock()
        self.settings = {"home": self._home, "max_services": 4}
        self.faults = {"fill_disk": self._fill_disk} if own_mounts else {}

    async def __aenter__(self):
        if self._own_mounts:
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=64m", "home", self._home], check=True
            )
        return self

    async def __aexit__(self, *_):
        end_all(self._home)
        for predictor in self.predictors():
            predictor.kill()
        if self._own_mounts:
            subprocess.run(["umount", "--lazy", self._home], check=True)

    def predictors(self):
        return predictors_under(self._home)

    async def services(self):
        """One for each process, and for each folder that has none, as that of a sleeper."""
        found = []
        for process in self.predictors():
            words = process.info["cmdline"]
            with contextlib.suppress(psutil.NoSuchProcess):
                key = words[words.index("--served-model-name") + 1].removesuffix(".base")
                found.append((key, process.create_time()))
        running = {key for key, _ in found}
        for file in list(self._home.glob("services/*/*/service.json")):
            with contextlib.suppress(FileNotFoundError):
                if (key := json.loads(file.read_text())["id"]["submission_id"]) not in running:
                    found.append((key, file.stat().st_mtime))
        return found

    def adapters(self):
        return {folder.name for folder in self._home.glob("services/*/*/*adapters/[!.]*")}

    async def artifacts(self):
        with contextlib.suppress(FileNotFoundError):
            return {
                folder.name: sum(file.stat().st_size for file in folder.rglob("*"))
                for folder in self._home.glob("artifacts/*/*")
            }
        return await self.artifacts()  # something was deleted in mid-count

    async def _fill_disk(self, rng):
        ballast = self._home / "ballast"
        async with self._disk:
            try:
                with ballast.open("wb", buffering=0) as file:
                    while True:
                        os.write(file.fileno(), bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            await asyncio.sleep(rng.uniform(4, 8))
            ballast.unlink()
        return True
