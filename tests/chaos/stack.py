"""Three NATS servers and two replicas of each service, restarted whenever they die."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import sys
from functools import partial

from modelyard import Settings
from modelyard.bus.link import Link
from modelyard.errors import ModelyardError
from modelyard.services import NAMES
from modelyard.stack.children import Children
from modelyard.state import State, create_layout
from modelyard.system.processes import free_port
from modelyard.system.tasks import stop
from tests.waiting import eventually

LEASE_SECONDS = 5
SETTINGS = {
    "nats_replicas": 3,
    "lease_seconds": LEASE_SECONDS,
    "max_attempts": 10,
    "max_backoff_seconds": 2,
    "stop_grace_seconds": 0,
    "repair_seconds": 1,
    "sweep_seconds": 3,
    "orphan_grace_seconds": 3,
    "request_timeout_seconds": 30,
    "light_defaults": True,
    "allow_folders": True,
    "engine": "predictor",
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
    def __init__(self, folder, nats_program, settings):
        self.armed = folder / "armed"
        self.armed.mkdir()
        self.admin_key = secrets.token_hex(16)
        self.gateway_ports = [free_port(), free_port()]
        self._endpoint_ports = [free_port(), free_port()]
        if settings.get("serving") == "kserve":  # with no load balancer, the first gateway's
            settings = settings | {"endpoint_url": f"http://127.0.0.1:{self._endpoint_ports[0]}"}
        self.nats_names = [f"nats-{number}" for number in range(3)]
        self.service_names = [f"{name}-{replica}" for name in NAMES for replica in range(2)]
        self.deaths = []
        self._folder, self._program = folder, nats_program
        self._ports = [(free_port(), free_port()) for _ in self.nats_names]
        self.url = ",".join(f"nats://127.0.0.1:{port}" for port, _ in self._ports)
        self.settings = Settings(
            **SETTINGS | settings, nats_url=self.url, admin_key=self.admin_key, config=os.devnull
        )
        self._children = Children(folder)

    @contextlib.asynccontextmanager
    async def running(self):
        supervisor = asyncio.create_task(self._supervise())
        try:
            for name, ports in zip(self.nats_names, self._ports, strict=True):
                self._start_nats(name, *ports)
                await asyncio.sleep(0.3)
            link = await eventually(self._connect)
            try:
                await self._form_cluster(link)
                await self._keep_every_revision(link)
                for name in self.service_names:
                    self._start_service(name)
                yield self
            finally:
                await link.close()
        finally:
            await stop([supervisor])
            self._children.end(0)

    def send(self, name, signal_number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._children.pids[name], signal_number)

    async def print_tasks(self):
        deaths = list(self.deaths)
        for name in self.service_names:
            self.send(name, signal.SIGUSR1)
        await asyncio.sleep(2)
        self.deaths = deaths  # one that was still starting has died of the signal

    async def nats_leader(self):
        link = self.state.link
        info = await link.patiently(lambda: link.jetstream.stream_info(self.state.events.name))
        return info.cluster.leader

    async def _supervise(self):
        while True:
            self.deaths += self._children.restart_dead()
            await asyncio.sleep(0.2)

    async def _connect(self):
        with contextlib.suppress(ModelyardError):
            return await Link.connect(self.settings, self.url, name="harness", patience=120)

    async def _lay_out(self, link):
        with contextlib.suppress(ModelyardError):  # until the third server has joined
            await create_layout(link, self.settings)
            return True

    async def _form_cluster(self, link):
        """Servers that start in the same instant now and then take no replicated stream."""
        for _ in range(4):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(20):
                    await eventually(partial(self._lay_out, link))
                self.deaths.clear()
                return
            for name in self.nats_names:
                self.send(name, signal.SIGKILL)
                await asyncio.sleep(1)
        raise AssertionError("the three NATS servers formed no cluster")

    async def _keep_every_revision(self, link):
        """So that the verdict sees each change of status, and not just those that it catches."""
        self.state = await State.open(link, self.settings)
        info = await link.patiently(lambda: link.jetstream.stream_info("KV_modelyard_records"))
        config = info.config.evolve(max_msgs_per_subject=1_000_000)
        await link.patiently(lambda: link.jetstream.update_stream(config))

    def _start_nats(self, name, port, route_port):
        config = self._folder / f"{name}.conf"
        routes = [f"nats://127.0.0.1:{route}" for _, route in self._ports]
        options = {
            "server_name": name,
            "listen": f"127.0.0.1:{port}",
            "jetstream": {"store_dir": str(self._folder / name)},
            "cluster": {"name": "chaos", "listen": f"127.0.0.1:{route_port}", "routes": routes},
        }
        config.write_text(json.dumps(options, indent=1) + "\n")
        self._children.start(name, [str(self._program), "-c", str(config)], os.environ)

    def _start_service(self, name):
        service, replica = name.split("-")
        own = {"gateway_port": self.gateway_ports[int(replica)]}
        if self.settings.endpoint_url:
            own["endpoint_port"] = self._endpoint_ports[int(replica)]
        if name == "checker-0":  # a profile doubles a submission's cost, so one checker skips it
            own["evaluations"] = ("score",)
        settings = self.settings.model_copy(update=own).as_environment()
        command = [sys.executable, "-m", "tests.chaos.mortal", str(self.armed), service]
        self._children.start(name, command, os.environ | settings)
