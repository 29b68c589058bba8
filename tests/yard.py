"""Services on a real bus, inside the test's own process."""

import asyncio
import contextlib
import importlib
import json
from dataclasses import dataclass

from modelyard import Client, Settings
from modelyard.bus.link import Link
from modelyard.serving.process import end_all
from modelyard.state import State, create_layout
from modelyard.system.tasks import stop
from modelyard.worker.loop import Worker
from tests.waiting import all_acked, eventually

QUICK = {
    "lease_seconds": 5,
    "max_backoff_seconds": 0.05,
    "stop_grace_seconds": 0,
    "repair_seconds": 0.1,
    "light_defaults": True,
}


@dataclass
class Replica:
    task: asyncio.Task
    stopping: asyncio.Event

    async def stop(self):
        self.stopping.set()
        await self.task


class Yard:
    def __init__(self, nats_url, home, **settings):
        self.settings = Settings(nats_url=nats_url, home=home, **QUICK | settings)
        self.client = Client(settings=self.settings)
        self._url = nats_url
        self._replicas = []

    async def __aenter__(self):
        link = await Link.connect(self.settings, self._url, name="test")
        await create_layout(link, self.settings)
        self.state = await State.open(link, self.settings)
        return self

    async def __aexit__(self, *_):
        ended = [replica.task for replica in self._replicas if replica.task.done()]
        await stop(replica.task for replica in self._replicas)
        await self.client.close()
        await self.state.link.close()
        end_all(self.settings.home)
        for task in ended:
            task.result()  # a service that crashed fails the test

    async def start(self, name, service=None, **overrides):
        """Start a replica of the real service `name`, or of the given Service under that name."""
        settings = Settings(**dict(self.settings) | overrides)
        stopping, opened = asyncio.Event(), asyncio.Event()

        async def run():
            async with contextlib.AsyncExitStack() as resources:
                link = await Link.connect(settings, self._url, name=name)
                resources.push_async_callback(link.close)
                await create_layout(link, settings)
                bus = await State.open(link, settings)
                chosen = service
                if chosen is None:
                    module = importlib.import_module(f"modelyard.services.{name}.service")
                    chosen = await resources.enter_async_context(module.open_service(settings, bus))
                opened.set()
                await Worker(name, chosen, bus, settings).run(stopping)

        replica = Replica(asyncio.create_task(run()), stopping)
        self._replicas.append(replica)
        await eventually(lambda: opened.is_set() or (replica.task.done() and replica.task.result()))
        return replica

    async def start_all(self, *names, **overrides):
        names = names or ("manager", "quantizer", "deployer", "checker", "deleter")
        return {name: await self.start(name, **overrides) for name in names}

    async def publish(self, subject, body):
        """Publish as an outsider would. Returns the event's sequence."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return (await self.state.link.jetstream.publish(subject, data)).seq

    async def events(self, subject=None):
        """Every event in the stream so far that is JSON, each with its `subject`."""
        return [
            {"subject": message.subject, **json.loads(message.data)}
            async for message in self.state.events.read(subject)
            if message.data.startswith(b"{") and message.data.endswith(b"}")
        ]

    async def subjects(self):
        return [message.subject async for message in self.state.events.read()]

    async def log(self, submission_id):
        return [line.entry async for line in self.state.journal.lines(submission_id)]

    async def until(self, submission_id, condition, seconds=90):
        """The record, once it exists and `condition` holds."""
        record = None

        async def holds():
            nonlocal record
            record = await self.state.records.get(submission_id)
            return record is not None and condition(record)

        try:
            await eventually(holds, seconds)
        except AssertionError as error:
            error.add_note(f"The record is: {record and record.model_dump_json(indent=1)}")
            for other in await self.state.records.live():
                error.add_note(f"{other.submission_id} is {other.status}: {other.stages[-1]!r}")
            raise
        return record

    async def drained(self):
        await eventually(lambda: all_acked(self.state))

    def artifacts(self):
        return sorted(self.settings.home.glob("artifacts/*/*"))
