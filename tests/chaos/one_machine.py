"""The back ends of one machine: predictor processes, and artifacts in the home folder."""

import contextlib
import json
import os

import psutil

FOREIGN = "iforeign00000"
_FOREIGN_FILES = (
    f"artifacts/{FOREIGN}/{'0' * 32}-0/model.safetensors",
    f"services/{FOREIGN}/theirs/service.log",
    "notes.txt",
)


class OneMachine(contextlib.AsyncExitStack):
    is_one_machine = True

    def __init__(self, processes, disk):
        super().__init__()
        self._processes, self.home = processes, processes.folder / "home"
        self.disks = [self.enter_context(disk(self.home, processes.folder))]
        self.settings, self.faults, self.secrets = {}, {}, ()
        for name in _FOREIGN_FILES:
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(name)

    async def services(self):
        """One for each process, and for each folder that has none, as that of a sleeper."""
        found = []
        for pid, words in self._processes.predictors().items():
            with contextlib.suppress(psutil.NoSuchProcess):
                key = words[words.index("--served-model-name") + 1].removesuffix(".base")
                if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append((key, process.create_time()))
        running = {key for key, _ in found}
        for file in self._ours("services/*/*/service.json"):
            key, text = file.parent.name, b""
            with contextlib.suppress(FileNotFoundError):
                written, text = file.stat().st_mtime, file.read_bytes()
                with contextlib.suppress(ValueError):
                    key = json.loads(text)["id"]["submission_id"]
                if key not in running:
                    found.append((key, written))
        return found

    def adapters(self):
        return {folder.name for folder in self._ours("services/*/*/*adapters/[!.]*")}

    async def artifacts(self):
        """When each file was written, by its artifact's key and its name."""
        found = {folder.name: {} for folder in self._ours("artifacts/*/*")}
        for file in self._ours("artifacts/*/*/[!.]*"):
            with contextlib.suppress(FileNotFoundError, KeyError):
                found[file.parent.name][file.name] = file.stat().st_mtime
        return found

    async def read(self, key, name):
        for file in self._ours(f"artifacts/*/{key}/{name}"):
            with contextlib.suppress(FileNotFoundError):
                return file.read_bytes()
        return None

    async def rot(self, key, name, data):
        """Its size and time stay. A process that has the file open keeps the bytes that it read."""
        for file in self._ours(f"artifacts/*/{key}/{name}"):
            with contextlib.suppress(OSError):
                was, rotten = file.stat(), self.home / "rotten"
                rotten.write_bytes(data)
                os.utime(rotten, ns=(was.st_atime_ns, was.st_mtime_ns))
                with rotten.open("rb") as opened:
                    os.fsync(opened.fileno())
                rotten.replace(file)
                return True
        return False

    async def foreign_harmed(self):
        files = {name: self.home / name for name in _FOREIGN_FILES}
        return [name for name, it in files.items() if not it.exists() or it.read_text() != name]

    def _ours(self, pattern):
        while True:
            with contextlib.suppress(FileNotFoundError):  # something was deleted in mid-walk
                return [path for path in self.home.glob(pattern) if FOREIGN not in path.parts]
