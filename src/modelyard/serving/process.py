"""The serving back end of one machine: each inference service is a process on loopback."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import subprocess
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import aiohttp
import psutil
from pydantic import BaseModel, ValidationError

from modelyard.errors import BlockedError, TemporaryError
from modelyard.schemas.service import ServiceFacts, ServiceId
from modelyard.schemas.unknown import rewritten
from modelyard.serving import ListedService, NoRoomError, Ready, Report, ServiceSpec
from modelyard.serving.engines import (
    choose_engine,
    describe_engine,
    load_failure,
    local_command,
    local_variables,
    root_cause,
)
from modelyard.serving.placement import Placement, Tenant, place, place_twin
from modelyard.settings import PREFIX, Settings
from modelyard.stores import Access, ArtifactStore
from modelyard.stores.opening import open_store
from modelyard.system.disk import using_folder
from modelyard.system.files import write_private
from modelyard.system.findings import Finding
from modelyard.system.processes import ProcessId, free_port, log_end, spawn
from modelyard.system.threads import off_loop

_STATE = "service.json"
_LOG = "service.log"
_STOP_SECONDS = 3
_SECRET_VARIABLES = (PREFIX, "AWS_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "VLLM_API_KEY")


class _State(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    id: ServiceId
    port: int
    process: ProcessId
    placement: Placement | None = None
    """None if release 0.1.0 started it."""
    ready: bool = False


@contextlib.asynccontextmanager
async def open_serving(settings: Settings, installation: str) -> AsyncIterator["ProcessServing"]:
    async with open_store(settings, installation) as store:
        yield ProcessServing(settings, installation, store)


async def check_rights(uses: Collection[Access], settings: Settings) -> list[Finding]:
    return []  # starting a process takes none


def check_devices(settings: Settings) -> Finding:
    try:
        return Finding("gpu", "ok", describe_engine(settings))
    except BlockedError as error:
        return Finding("gpu", "failed", error.message)


class ProcessServing:
    """Keeps a folder per service, so its process outlives the deployer and can still be found."""

    def __init__(self, settings: Settings, installation: str, store: ArtifactStore) -> None:
        self._settings = settings
        self._root = settings.home / "services" / installation
        self._store = store
        self._children: dict[ServiceId, subprocess.Popen[bytes]] = {}

    async def apply(self, spec: ServiceSpec) -> None:
        with using_folder(self._root):
            if not await off_loop(partial(self._may_start, spec)):  # before any download
                return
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
                    if await _serves(session, endpoint, spec.served_name):
                        with using_folder(self._root):
                            await off_loop(partial(self._note_ready, state))
                        return _ready(state, endpoint)
                    await asyncio.sleep(0.05)
            raise await self._cause_of_death(spec.id)
        finally:
            self._children.pop(spec.id, None)

    async def log(self, service: ServiceId) -> str:
        return await off_loop(partial(log_end, self._folder(service) / _LOG))

    async def services(self) -> list[ListedService]:
        return await off_loop(
            lambda: [ListedService(s.id, s.process.is_alive()) for s in self._states()]
        )

    async def delete(self, service: ServiceId) -> None:
        def remove() -> None:
            folder = self._folder(service)
            with self._locked():
                if state := _read(folder):
                    if state.id.is_later_than(service):
                        return
                    _end(state, folder)
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(folder)

        with using_folder(self._root):
            await off_loop(remove)

    async def installations(self) -> set[str]:
        return await off_loop(lambda: {each.parent.name for each in self._root.parent.glob("*/*/")})

    def _folder(self, service: ServiceId) -> Path:
        return self._root / service.name()

    def _may_start(self, spec: ServiceSpec) -> bool:
        with self._locked():
            return self._make_way(spec) is not None

    def _make_way(self, spec: ServiceSpec) -> Placement | None:
        """End any earlier service of the name, and find room. None if there is nothing to start."""
        folder = self._folder(spec.id)
        if state := _read(folder):
            running = state.id == spec.id and state.process.is_alive()
            if running or state.id.is_later_than(spec.id):
                return None
            _end(state, folder)
        return self._place(spec)

    def _start(self, spec: ServiceSpec, weights: Path) -> None:
        folder = self._folder(spec.id)
        with self._locked():  # until the placement is stored, so that no two get the same bytes
            if (placement := self._make_way(spec)) is None:
                return
            folder.mkdir(exist_ok=True)
            (folder / _LOG).unlink(missing_ok=True)
            port = free_port()

            def remember(process: ProcessId) -> None:
                state = _State(id=spec.id, port=port, process=process, placement=placement)
                write_private(folder / _STATE, state.model_dump_json())

            environment = {
                name: value
                for name, value in os.environ.items()
                if not name.startswith(_SECRET_VARIABLES)
            } | local_variables(placement)
            command = local_command(spec, weights, port, placement, self._settings)
            self._children[spec.id] = spawn(command, environment, folder / _LOG, remember)

    def _states(self) -> list[_State]:
        return [state for _, state in _readable(self._root.glob("*/"))]

    def _place(self, spec: ServiceSpec) -> Placement:
        engine, gpus = choose_engine(self._settings)
        states = self._states()
        running = {state.id: state for state in states if state.process.is_alive()}
        tenants = [Tenant(s.placement, s.ready) for s in running.values() if s.placement]
        lost = {s.id.place: s.placement for s in states if s.ready and s.id not in running}
        if spec.id.place not in lost:  # a newcomer must not take what a restore will need
            tenants += [Tenant(each, ready=False) for each in lost.values() if each]
        live = running.get(spec.twin_of) if spec.twin_of else None
        if live is None or live.placement is None:
            return place(spec, engine, gpus, tenants)
        _require_host_memory(live.process)
        return place_twin(live.placement, gpus, tenants)

    def _note_ready(self, state: _State) -> None:
        folder = self._folder(state.id)
        with self._locked():
            if _read(folder) == state:
                file, noted = folder / _STATE, state.model_copy(update={"ready": True})
                write_private(file, rewritten(file.read_bytes(), state, noted).decode())

    async def _cause_of_death(self, service: ServiceId) -> Exception:
        child = self._children.get(service)
        status = await off_loop(child.wait) if child else None
        words = root_cause(await self.log(service)) or "It wrote nothing."
        if status is not None and status < 0:
            return TemporaryError(
                "service_killed",
                f"The inference service was killed by signal {-status} as it started. "
                "If nobody did that, this machine has too little memory for the model.",
            )
        # Another deployer's child, or another program took its port or its memory meanwhile.
        if status in (None, 0, os.EX_TEMPFAIL) or "Free memory on" in words:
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
    for folder, state in _readable(home.glob("services/*/*/")):
        _end(state, folder)


def _readable(folders: Iterable[Path]) -> Iterator[tuple[Path, _State]]:
    for folder in sorted(folders):
        with contextlib.suppress(BlockedError):
            if state := _read(folder):
                yield folder, state


def _read(folder: Path) -> _State | None:
    try:
        return _State.model_validate_json((folder / _STATE).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        message = f"{folder / _STATE} has an unknown format. If a newer version wrote it, upgrade."
        raise BlockedError("unknown_format", message) from error


def _ready(state: _State, endpoint: str) -> Ready:
    if (placement := state.placement) is None:
        return Ready(endpoint, None)
    service = ServiceFacts(name=state.id.name(), engine=placement.engine, device=placement.device)
    return Ready(endpoint, {placement.gpu.name: 1} if placement.gpu else {}, service)


def _require_host_memory(live: ProcessId) -> None:
    """A replica that had to make do with less than the live service would not measure it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        leader = psutil.Process(live.pid)
        used = sum(each.memory_info().rss for each in (leader, *leader.children(recursive=True)))
        if used > (free := psutil.virtual_memory().available):
            sizes = f"It needs {used / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free."
            raise NoRoomError(sizes)


def _end(state: _State, folder: Path) -> None:
    if not state.process.end(_STOP_SECONDS, folder / _LOG):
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
