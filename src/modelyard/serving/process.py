"""The serving back end of one machine: each inference service is a process on loopback."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from modelyard.errors import BlockedError, TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.schemas.events import Artifact
from modelyard.schemas.service import ServiceFacts, ServiceId
from modelyard.serving import ListedService, NoRoomError, Ready, Report, ServiceSpec, adapters
from modelyard.serving.engines import (
    ANY_NAME_VARIABLE,
    describe_engine,
    find_devices,
    load_failure,
    local_command,
    local_variables,
    root_cause,
)
from modelyard.serving.placement import Placement, Tenant, place, place_twin
from modelyard.serving.process_state import (
    LOG,
    ProcessState,
    end,
    read_state,
    readable_states,
    stamp_of,
)
from modelyard.settings import PREFIX, Settings
from modelyard.stores import Access, ArtifactStore
from modelyard.stores.integrity import damage_in, fetch_whole
from modelyard.stores.opening import open_store
from modelyard.system.disk import using_folder
from modelyard.system.files import make_folder
from modelyard.system.findings import Finding
from modelyard.system.processes import ProcessId, free_port, log_end, spawn
from modelyard.system.threads import off_loop

_ADAPTERS = "adapters"
_FETCHED_ADAPTERS = "fetched-adapters"
_TAKEN = ("Free memory on", "Address already in use")
_SECRET_VARIABLES = (PREFIX, "AWS_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "VLLM_API_KEY")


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
        weights = await fetch_whole(self._store, key, self._folder(spec.id) / key)
        await self._drop_damaged_adapters(spec.id)
        with using_folder(self._root):
            await off_loop(partial(self._start, spec, weights))

    async def wait_ready(self, spec: ServiceSpec, report: Report | None = None) -> Ready:
        folder = self._folder(spec.id)
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
                while (state := read_state(folder)) and state.id == spec.id and self._runs(state):
                    if model := await _served(session, state.endpoint, spec.served_name):
                        with using_folder(self._root):
                            await off_loop(partial(self._note_ready, state))
                        return _ready(state, model.get("max_model_len"))
                    await asyncio.sleep(0.05)
            raise await self._cause_of_death(spec.id)
        finally:
            self._children.pop(spec.id, None)

    async def attach(self, service: ServiceId, endpoint: str, adapter: Artifact) -> None:
        folder, key = self._folder(service), adapter.key
        if not await off_loop((folder / _ADAPTERS / key).exists):
            files = await fetch_whole(self._store, key, folder / _FETCHED_ADAPTERS / key)
            with using_folder(self._root):
                await off_loop(partial(self._lay, service, files, key))
        words = await adapters.refusal_of(endpoint, key)
        state = await off_loop(partial(read_state, folder))
        if not (state and state.id == service and state.endpoint == endpoint and self._runs(state)):
            raise adapters.unreachable(endpoint, "it has ended.")  # another may have its port
        if words is not None:
            raise adapters.refused(key, words, await self.log(service))

    async def detach(self, key: str) -> None:
        with using_folder(self._root):
            holders = await off_loop(partial(self._remove_adapter, key))
        await asyncio.gather(*(adapters.unload(endpoint, key) for endpoint in holders))

    async def sleep(self, service: ServiceId) -> None:
        def put_to_sleep() -> None:
            folder = self._folder(service)
            with self._locked():
                if (state := read_state(folder)) and not state.id.is_later_than(service):
                    state.note(folder, asleep=True)
                    end(state, folder)

        with using_folder(self._root):
            await off_loop(put_to_sleep)

    async def tend(self) -> None:
        """A process needs no upkeep."""

    async def log(self, service: ServiceId) -> str:
        return await off_loop(partial(log_end, self._folder(service) / LOG))

    async def services(self) -> list[ListedService]:
        return await off_loop(self._listed)

    async def delete(self, service: ServiceId) -> None:
        def remove() -> None:
            folder = self._folder(service)
            with self._locked():
                if not ((state := read_state(folder)) and state.id.is_later_than(service)):
                    end(state, folder)
                    _remove(folder)

        with using_folder(self._root):
            await off_loop(remove)

    async def installations(self) -> set[str]:
        return await off_loop(lambda: {each.parent.name for each in self._root.parent.glob("*/*/")})

    def _folder(self, service: ServiceId) -> Path:
        return self._root / service.name()

    def _runs(self, state: ProcessState) -> bool:
        return state.runs(self._folder(state.id))

    def _serves(self, state: ProcessState) -> bool:
        """One whose files have changed counts as lost, so that its restore checks their hashes."""
        if not (runs := self._runs(state)) or not state.has_changed_files:
            return runs
        with self._locked():  # an adapter may be on its way out
            current = read_state(self._folder(state.id))
            return current is not None and not current.has_changed_files

    async def _drop_damaged_adapters(self, service: ServiceId) -> None:
        """The engine then refuses their names, until they are whole and attached again."""
        folder = self._folder(service)
        for files in await off_loop(partial(_laid, folder)):
            if await damage_in(files):
                await off_loop(partial(_remove, folder / _ADAPTERS / files.name))

    def _may_start(self, spec: ServiceSpec) -> bool:
        with self._locked():
            return self._make_way(spec) is not None

    def _make_way(self, spec: ServiceSpec) -> Placement | None:
        """End any earlier service of the name, and find room. None if there is nothing to start."""
        folder = self._folder(spec.id)
        if state := read_state(folder):
            running = state.id == spec.id and self._runs(state) and not state.has_changed_files
            if running or state.id.is_later_than(spec.id):
                return None
        end(state, folder)
        return self._place(spec)

    def _start(self, spec: ServiceSpec, weights: Path) -> None:
        folder = self._folder(spec.id)
        with self._locked():  # until the placement is stored, so that no two get the same bytes
            if (placement := self._make_way(spec)) is None:
                return
            make_folder(folder)
            self._prepare_adapters(spec, weights)
            (folder / LOG).unlink(missing_ok=True)
            port = free_port()

            def remember(process: ProcessId) -> None:
                ProcessState(
                    id=spec.id,
                    port=port,
                    process=process,
                    placement=placement,
                    weights=str(weights),
                    stamps={str(each): stamp_of(each) for each in (weights, *_laid(folder))},
                ).write(folder)

            environment = {
                name: value
                for name, value in os.environ.items()
                if not name.startswith((*_SECRET_VARIABLES, ANY_NAME_VARIABLE))
            } | local_variables(placement, folder / _ADAPTERS)
            command = local_command(
                spec, weights, port, placement, self._settings, folder / _ADAPTERS
            )
            self._children[spec.id] = spawn(command, environment, folder / LOG, remember)

    def _prepare_adapters(self, spec: ServiceSpec, weights: Path) -> None:
        """Those of an earlier life may have been made for other weights."""
        folder = self._folder(spec.id)
        earlier = read_state(folder)
        kept = _laid(folder)
        _remove(folder / _ADAPTERS)  # laid afresh, as a power cut may have emptied their configs
        if not earlier or (earlier.id, earlier.weights) != (spec.id, str(weights)):
            _remove(folder / _FETCHED_ADAPTERS)
            kept = []
        if spec.adapter_rank:
            (folder / _ADAPTERS).mkdir()
        for files in kept:
            adapters.lay(files, folder / _ADAPTERS / files.name, str(weights))

    def _lay(self, service: ServiceId, files: Path, key: str) -> None:
        folder = self._folder(service)
        with self._locked():
            if (state := read_state(folder)) is None:
                end(None, folder)
                _remove(folder)  # which the fetch has made anew
            elif state.id == service and not (folder / _ADAPTERS / key).exists():
                state.note(folder, stamps=state.stamps | {str(files): stamp_of(files)})
                adapters.lay(files, folder / _ADAPTERS / key, state.weights)

    def _remove_adapter(self, key: str) -> list[str]:
        """Returns the endpoints of the running engines that had it."""
        places = [
            each / name / key
            for each in self._root.glob("*/")
            for name in (_ADAPTERS, _FETCHED_ADAPTERS)
        ]
        if not (found := [each for each in places if each.exists()]):
            return []
        with self._locked():
            holders = list(readable_states({each.parent.parent for each in found}))
            for each in found:
                _remove(each)
            for folder, state in holders:
                others = {at: it for at, it in state.stamps.items() if Path(at).name != key}
                state.note(folder, stamps=others)
        return [state.endpoint for _, state in holders if self._runs(state)]

    def _listed(self) -> list[ListedService]:
        states = self._states()
        running = {state.id: _share_of_memory(state) for state in states if self._serves(state)}
        totals: Counter[str] = Counter()
        for device, size in running.values():
            totals[device] += size
        shares = {each: size / totals[device] for each, (device, size) in running.items()}
        # A service that is being put to sleep may have ended since its state was read.
        asleep = {s.id for s in self._states() if s.asleep and s.id not in running}
        return [
            ListedService(s.id, s.id in running, s.id in asleep, shares.get(s.id, 0.0))
            for s in states
        ]

    def _states(self) -> list[ProcessState]:
        return [state for _, state in readable_states(self._root.glob("*/"))]

    def _place(self, spec: ServiceSpec) -> Placement:
        engine, devices = find_devices(self._settings)
        states = self._states()
        running = [state for state in states if self._runs(state)]
        tenants = [Tenant(s.id, s.placement, s.ready) for s in running if s.placement]
        lost = [s for s in states if s.ready and not s.asleep and s not in running]
        # A newcomer must not take what a restore will need.
        if all(state.id.place != spec.id.place for state in lost):
            tenants += [Tenant(s.id, s.placement, ready=False) for s in lost if s.placement]
        devices = [device.with_its(tenants) for device in devices]
        live = next((state for state in states if state.id == spec.twin_of), None)
        if live is None or live.placement is None:
            had = (s.placement.context for s in states if s.id == spec.id and s.placement)
            return place(spec, engine, devices, next(had, 0))
        if live in running:
            _require_host_memory(live.process)
        return place_twin(live.placement, devices)

    def _note_ready(self, state: ProcessState) -> None:
        folder = self._folder(state.id)
        with self._locked():
            if read_state(folder) == state:
                state.note(folder, ready=True)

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
        if status in (None, 0, os.EX_TEMPFAIL) or any(each in words for each in _TAKEN):
            return TemporaryError("service_ended", f"The inference service ended early: {words}")
        return load_failure(words)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        make_folder(self._root)
        with (self._root / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def end_all(home: Path) -> None:
    """End every inference service's process. The next manager finds them dead and restores them."""
    for folder in sorted(home.glob("services/*/*/")):
        with contextlib.suppress(BlockedError):
            end(read_state(folder), folder)


def _laid(folder: Path) -> list[Path]:
    """The artifacts that a service's adapters are links into."""
    return [(each / MANIFEST_NAME).resolve().parent for each in folder.glob(f"{_ADAPTERS}/[!.]*")]


def _share_of_memory(state: ProcessState) -> tuple[str, int]:
    """Its device, and its bytes there. Release 0.1.0 kept neither."""
    return (state.placement.device, state.placement.bytes) if state.placement else ("unknown", 1)


def _remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _ready(state: ProcessState, listed_context: int | None) -> Ready:
    """The engine has the last word on its context: `vllm_arguments` or the model may set it."""
    if (placement := state.placement) is None:
        return Ready(state.endpoint, None)
    service = ServiceFacts(
        name=state.id.name(),
        engine=placement.engine,
        device=placement.device,
        context=listed_context or placement.context or None,
    )
    return Ready(state.endpoint, {placement.gpu.name: 1} if placement.gpu else {}, service)


def _require_host_memory(live: ProcessId) -> None:
    """A replica that had to make do with less than the live service would not measure it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        leader = psutil.Process(live.pid)
        used = sum(each.memory_info().rss for each in (leader, *leader.children(recursive=True)))
        if used > (free := psutil.virtual_memory().available):
            sizes = f"It needs {used / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free."
            raise NoRoomError(sizes, ())


async def _served(session: aiohttp.ClientSession, endpoint: str, model: str) -> dict[str, Any]:
    """The model's entry, if this port is healthy and has it: another program may have taken it."""
    try:
        async with session.get(f"{endpoint}/health", raise_for_status=True):
            pass
        async with session.get(f"{endpoint}/v1/models", raise_for_status=True) as response:
            return next((it for it in (await response.json())["data"] if it["id"] == model), {})
    except (aiohttp.ClientError, TimeoutError, KeyError, TypeError, ValueError):
        return {}
