"""An installation: NATS and two replicas of each service, on the back ends of a world."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
from collections import Counter

from modelyard import Settings
from modelyard.bus.link import Link
from modelyard.services import NAMES
from modelyard.state import State, create_layout
from modelyard.system.tasks import guarded, guarding
from tests.chaos import clock, forks
from tests.chaos.patience import fair_sleep, insist, within
from tests.chaos.processes import kill, lasting_port

LEASE_SECONDS = 3
MAX_ATTEMPTS = 20
SETTINGS = {
    "lease_seconds": LEASE_SECONDS,
    "max_attempts": MAX_ATTEMPTS,
    "max_backoff_seconds": 1,
    "stop_grace_seconds": 0,
    "repair_seconds": 1,
    "sweep_seconds": 3,
    "orphan_grace_seconds": 3,
    "request_timeout_seconds": 30,
    "light_defaults": True,
    "allow_folders": True,
    "engine": "predictor",
    "serving_device": "cpu",
    "max_services": 4,
    "stress_gate_seconds": 60,
    "profile_seconds": 1,
    "score_min_replies": 4,
    "score_max_replies": 8,
    "score_batch": 4,
    "retirement_risk": 0,
    "sleep_after_seconds": 4,
    "gateway_host": "127.0.0.1",
}


class Stack:
    def __init__(self, processes, world, settings):
        self.processes, self.folder, self.home = processes, processes.folder, world.home
        self.clocks, self.covered = clock.Clocks(self.folder), Counter()
        self.admin_key = secrets.token_hex(16)
        self.secrets = {self.admin_key, *world.secrets}
        self.gateway_ports = [lasting_port(), lasting_port()]
        self.is_up, self.state, self.url = asyncio.Event(), None, None
        self._world, self._endpoint_ports = world, [lasting_port(), lasting_port()]
        self._settings = SETTINGS | world.settings | settings
        self._settings |= {"home": self.home, "admin_key": self.admin_key, "config": os.devnull}
        if not world.is_one_machine:  # with no load balancer, the first gateway's
            self._settings["endpoint_url"] = f"http://127.0.0.1:{self._endpoint_ports[0]}"

    @contextlib.asynccontextmanager
    async def running(self, bus, seconds):
        self.bus = bus
        self._settings["nats_replicas"] = bus.servers
        async with bus, guarding(self.processes.supervise()), guarding(bus.watch()):
            try:
                starting = guarded(self._start(), self._none_fails())
                await within(seconds, starting, lambda: "the stack has not started")
                yield self
            finally:
                await self.processes.close()
                if self.state:
                    await self.state.link.close()

    @property
    def disks(self):
        return [*self._world.disks, *self.bus.disks]

    def sync_disks(self):
        for disk in self.disks:
            disk.sync()

    def note_power_cut(self, files):
        self.covered["files that a power cut changed"] += files

    def variables(self, replica, **more):
        own = {"gateway_port": self.gateway_ports[replica]}
        if "endpoint_url" in self._settings:
            own["endpoint_port"] = self._endpoint_ports[replica]
        machine = 0 if self._world.is_one_machine else replica
        settings = Settings(**self._settings | own | more)
        return settings.as_environment() | {clock.MACHINE: str(machine)}

    def start_replicas(self, url, replicas):
        self.url = url
        if self.state:
            self.state.link.nats.set_server_pool(url.split(","))
        for replica in replicas:
            variables = self.variables(replica, nats_url=url)
            for name in NAMES:
                command = [sys.executable, "-m", "modelyard", "service", name]
                self.processes.keep(f"{name}-{replica}", command, variables)
        self.is_up.set()

    def stop_replicas(self):
        self.is_up.clear()
        for name in NAMES:
            self.processes.drop(f"{name}-1")

    async def print_tasks(self):
        for pid in self.processes.services():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        await asyncio.sleep(1)

    async def _none_fails(self):
        while not (failed := [words for status, words in forks.ended(self.folder) if status > 0]):
            await asyncio.sleep(0.5)
        raise AssertionError(f"{failed} failed at the start. See {self.processes.logs}.")

    async def _restart_nats_at_times(self):
        """Three new servers now and then take no replicated stream until they are restarted."""
        while self.bus.servers > 1:
            await fair_sleep(10)
            for pid in self.processes.nats_servers():
                kill([pid])
                await asyncio.sleep(1)
        await asyncio.Event().wait()

    async def _start(self):
        await self.bus.start()
        settings = Settings(**self._settings)
        link = await insist(lambda: Link.connect(settings, self.bus.url, name="harness"))
        await guarded(insist(lambda: create_layout(link, settings)), self._restart_nats_at_times())
        state = await insist(lambda: State.open(link, settings))
        # So that the verdict sees every revision of a record, and not just those that it catches.
        info = await insist(lambda: link.jetstream.stream_info(state.records.stream.name))
        config = info.config.evolve(max_msgs_per_subject=1_000_000)
        await insist(lambda: link.jetstream.update_stream(config))
        self.state = state
        await self.is_up.wait()
