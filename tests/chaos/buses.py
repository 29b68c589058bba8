"""The two ways in which a run has NATS, and the services on it."""

import asyncio
import contextlib
import json
import shutil
import socket
import sys
import time
from itertools import permutations

from modelyard.bus.layout import EVENT_STREAM
from modelyard.state.endpoints import Endpoints
from tests.chaos.disks import cut_power
from tests.chaos.gate import Gate
from tests.chaos.patience import insist
from tests.chaos.processes import kill, kill_all, lasting_port

_LED = (EVENT_STREAM, "KV_modelyard_records", "KV_modelyard_leases")
_LONGEST_BEHIND = 20


class LocalStack(contextlib.AsyncExitStack):
    """`modelyard up` itself, with its own NATS. The second replica of each service is beside it."""

    servers = 1

    def __init__(self, stack, disk, program):
        super().__init__()
        self._stack, self._processes, self._program = stack, stack.processes, program
        self.disks = [self.enter_context(disk(stack.home / "bus", stack.folder))]
        self.url, self._up = None, None
        self.faults = {"kill_nats": self._kill_nats, "kill_up": self._kill_up}

    async def start(self):
        (self._stack.home / "logs").symlink_to(self._processes.logs)  # where no fault loses them
        self._stack.sync_disks()
        variables = self._stack.variables(0, nats_server=self._program)
        self._processes.keep("up", [sys.executable, "-m", "modelyard", "up"], variables)
        while self.url is None:
            await asyncio.sleep(0.05)

    async def watch(self):
        """Each `up` gives its NATS a new port and token."""
        log, read = self._processes.logs / "up.log", 0
        while True:
            await asyncio.sleep(0.05)
            if self._up and self._up.poll() is not None:
                self._up, read = None, log.stat().st_size
                self._stack.stop_replicas()
            is_ready = self._up is None and b"Ready" in log.read_bytes()[read:]
            if is_ready and (url := self._announced()):
                self.url, self._up = url, self._processes.own["up"]
                self._stack.secrets.add(url.partition("//")[2].partition("@")[0])
                self._stack.start_replicas(url, [1])

    async def troubles(self):
        await self._stack.state.events.last_sequence()
        return ["`up` has ended"] * (self._up is None or self._up.poll() is not None)

    async def after_full_disk(self, disk):
        """`up` must heal by itself."""

    def _announced(self):
        with contextlib.suppress(OSError, ValueError):  # as a power cut may leave it
            return Endpoints.model_validate_json(
                (self._stack.home / "endpoints.json").read_bytes()
            ).nats_url

    async def _kill_nats(self, rng):
        return kill(self._processes.nats_servers())

    async def _kill_up(self, rng):
        return kill([self._processes.own["up"].pid])


class ThreeServers(contextlib.AsyncExitStack):
    """An operator's NATS. Each server has its own disk, and reaches another through a relay."""

    servers = 3

    def __init__(self, stack, disk, program):
        super().__init__()
        self._stack, self._processes, self._program = stack, stack.processes, program
        self._names = [f"nats-{number}" for number in range(3)]
        self.disks = [self.enter_context(disk(stack.folder / n, stack.folder)) for n in self._names]
        self._ports = {name: (lasting_port(), lasting_port()) for name in self._names}
        self._behind_since = {}
        self.url = ",".join(f"nats://127.0.0.1:{port}" for port, _ in self._ports.values())
        self.faults = {"kill_nats": self._kill_leader, "partition": self._partition}
        if disk.can_lose_power:
            self.faults["power_cut_of_one"] = self._cut_power_of_one

    async def start(self):
        self._routes = {
            (start, end): await self.enter_async_context(Gate(self._ports[end][1]))
            for start, end in permutations(self._names, 2)
        }
        # What a server tells the others as its address must lead nowhere, or they would use it.
        self._nowhere = self.enter_context(socket.socket())
        self._nowhere.bind(("127.0.0.1", 0))
        self._stack.sync_disks()
        for name in self._names:
            self._start(name)
            await asyncio.sleep(0.3)  # servers that start in one instant may take no stream

    async def watch(self):
        while self._stack.state is None:
            await asyncio.sleep(0.05)
        self._stack.start_replicas(self.url, [0, 1])
        await asyncio.Event().wait()

    async def troubles(self):
        """Every stream must have a leader, and two copies that have caught up."""
        streams = await self._stack.state.link.jetstream.streams_info()
        copies = dict.fromkeys(_LED) | {stream.config.name: stream.cluster for stream in streams}
        self._restart_outsider(copies)
        return [
            f"{name}: {of}"
            for name, of in copies.items()
            if not (of and of.leader and sum(bool(peer.current) for peer in of.replicas or ()) == 2)
        ]

    async def after_full_disk(self, disk):
        """As the manual tells an operator: the server starts again, and copies all anew."""
        with self._processes.held():
            await kill_all(lambda: [self._processes.own[disk.path.name].pid])
            shutil.rmtree(disk.path / "jetstream")
            disk.sync()

    def _restart_outsider(self, copies):
        """Version 2.10 can stay out of a stream after a restart, until its operator's next."""
        behind = {
            (self._processes.own[peer.name].pid, stream)
            for stream, of in copies.items()
            if of and of.leader
            for peer in of.replicas or ()
            if not peer.current
        }
        now = time.monotonic()
        self._behind_since = {each: self._behind_since.get(each, now) for each in behind}
        for (pid, stream), since in self._behind_since.items():
            if now - since > _LONGEST_BEHIND:
                print(f"  Restarting a NATS server that stays behind on {stream}: {copies[stream]}")
                self._stack.covered["NATS servers that stayed behind"] += len(kill([pid]))
                self._behind_since = {}
                return

    async def _leader(self, rng):
        stream, jetstream = rng.choice(_LED), self._stack.state.link.jetstream
        while not (name := (await insist(lambda: jetstream.stream_info(stream))).cluster.leader):
            await asyncio.sleep(0.2)
        return name

    async def _kill_leader(self, rng):
        return kill([self._processes.own[await self._leader(rng)].pid])

    async def _partition(self, rng):
        """A leader is cut off from the other two, and keeps its clients."""
        alone, way = await self._leader(rng), rng.choice((Gate.shut, Gate.silent))
        with contextlib.ExitStack() as cuts:
            for ends, gate in self._routes.items():
                if alone in ends:
                    cuts.enter_context(way(gate))
            await asyncio.sleep(rng.uniform(7, 12))
        return True

    async def _cut_power_of_one(self, rng):
        name = await self._leader(rng)
        with self._processes.held():
            await kill_all(lambda: [self._processes.own[name].pid])
            self._stack.note_power_cut(cut_power([self.disks[self._names.index(name)]]))
        return True

    def _start(self, name):
        port, route_port = self._ports[name]
        routes = [gate.port for (start, _), gate in self._routes.items() if start == name]
        options = {
            "server_name": name,
            "listen": f"127.0.0.1:{port}",
            "jetstream": {"store_dir": str(self._stack.folder / name), "sync_interval": "always"},
            "cluster": {
                "name": "chaos",
                "listen": f"127.0.0.1:{route_port}",
                "advertise": f"127.0.0.1:{self._nowhere.getsockname()[1]}",
                "pool_size": -1,  # one connection for each route
                "routes": [f"nats://127.0.0.1:{each}" for each in (route_port, *routes)],
            },
        }
        config = self._stack.folder / f"{name}.conf"
        config.write_text(json.dumps(options, indent=1) + "\n")
        self._processes.keep(name, [self._program, "-c", config])
