"""The serving back end of one machine: each inference service is a process on loopback."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import aiohttp
from pydantic import BaseModel

from modelyard.errors import TemporaryError
from modelyard.files import write_private
from modelyard.processes import ProcessId, free_port, spawn
from modelyard.serving import Found, Ready, Report, ServiceId, ServiceSpec
from modelyard.serving.engines import first_gpu, load_failure, local_command, root_cause
from modelyard.settings import PREFIX, Settings
from modelyard.stores import ArtifactStore
from modelyard.stores.disk import using_folder
from modelyard.threads import off_loop

_STATE = "service.json"
_LOG = "service.log"
_LOG_TAIL_BYTES = 2**16
_STOP_SECONDS = 3
_SECRET_VARIABLES = (PREFIX, "AWS_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class _State(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    id: ServiceId
    port: int
    process: ProcessId


class ProcessServing:
    """Keeps a folder per service, so its process outlives the deployer and can still be found."""

    def __init__(self, settings: Settings, installation: str, store: ArtifactStore) -> None:
        self._settings = settings
        self._root = settings.home / "services" / installation
        self._store = store
        self._children: dict[ServiceId, subprocess.Popen[bytes]] = {}

    async def apply(self, spec: ServiceSpec) -> None:
        key = spec.artifact.key
        weights = await self._store.fetch(key, self._folder(spec.id) / key)
        with using_folder(self._root):
            await off_loop(partial(self._start, spec, weights))

    async def wait_ready(self, spec: ServiceSpec, report: Report | None = None) -> Ready:
        folder = self._folder(spec.id)
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
                while (state := _read(folder)) and state.id == spec.id and state.process.is_alive():
                    endpoint = f"http://127.0.0.1:{state.port}"
                    if await _serves(session, endpoint, spec.id.submission_id):
                        gpu = await off_loop(first_gpu)
                        return Ready(endpoint, {gpu[0]: 1} if gpu else {})
                    await asyncio.sleep(0.05)
            raise await self._cause_of_death(spec.id)
        finally:
            self._children.pop(spec.id, None)

    async def services(self) -> list[Found]:
        def find() -> list[Found]:
            states = (_read(folder) for folder in self._root.glob("*/"))
            return [Found(state.id, state.process.is_alive()) for state in states if state]

        return await off_loop(find)

    async def delete(self, service: ServiceId) -> None:
        def remove() -> None:
            folder = self._folder(service)
            with self._locked():
                if state := _read(folder):
                    if state.id.is_later_than(service):
                        return
                    _end(state)
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(folder)

        with using_folder(self._root):
            await off_loop(remove)

    async def installations(self) -> set[str]:
        return await off_loop(lambda: {each.parent.name for each in self._root.parent.glob("*/*/")})

    def _folder(self, service: ServiceId) -> Path:
        return self._root / service.name()

    def _start(self, spec: ServiceSpec, weights: Path) -> None:
        folder = self._folder(spec.id)
        with self._locked():
            if state := _read(folder):
                running = state.id == spec.id and state.process.is_alive()
                if running or state.id.is_later_than(spec.id):
                    return
                _end(state)
            folder.mkdir(exist_ok=True)
            (folder / _LOG).unlink(missing_ok=True)
            port = free_port()

            def remember(process: ProcessId) -> None:
                state = _State(id=spec.id, port=port, process=process)
                write_private(folder / _STATE, state.model_dump_json())

            environment = {
                name: value
                for name, value in os.environ.items()
                if not name.startswith(_SECRET_VARIABLES)
            } | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
            command = local_command(spec, weights, port, self._settings.engine)
            self._children[spec.id] = spawn(command, environment, folder / _LOG, remember)

    async def _cause_of_death(self, service: ServiceId) -> Exception:
        child = self._children.get(service)
        status = await off_loop(child.wait) if child else None
        words = await off_loop(partial(_last_words, self._folder(service) / _LOG))
        if status is not None and status < 0:
            return TemporaryError(
                "service_killed",
                f"The inference service was killed by signal {-status} as it started. "
                "If nobody did that, this machine has too little memory for the model.",
            )
        if status in (None, 0, os.EX_TEMPFAIL):  # another deployer's child, or its port was taken
            return TemporaryError("service_ended", f"The inference service ended early: {words}")
        return load_failure(words)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        with (self._root / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def end_all(home: Path) -> None:
    """End every inference service's process. The next manager finds them dead and restores them."""
    for folder in home.glob("services/*/*/"):
        if state := _read(folder):
            _end(state)


def _read(folder: Path) -> _State | None:
    try:
        return _State.model_validate_json((folder / _STATE).read_bytes())
    except FileNotFoundError:
        return None


def _last_words(log: Path) -> str:
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        if words := root_cause(file.read().decode(errors="replace")):
            return words
    return "It wrote nothing."


def _end(state: _State) -> None:
    if not state.process.end(_STOP_SECONDS):
        raise TemporaryError(
            "service_remains", f"Process {state.process.pid} is still there after SIGKILL."
        )


async def _serves(session: aiohttp.ClientSession, endpoint: str, model: str) -> bool:
    """Whether this port is healthy and has this model: another program may have taken it."""
    try:
        async with session.get(f"{endpoint}/health", raise_for_status=True):
            pass
        async with session.get(f"{endpoint}/v1/models", raise_for_status=True) as response:
            return any(entry["id"] == model for entry in (await response.json())["data"])
    except (aiohttp.ClientError, TimeoutError, KeyError, TypeError, ValueError):
        return False
