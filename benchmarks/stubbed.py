"""Real service processes whose stage work is stubbed: no model is read, served or judged.

The manager, gateway, deployer and deleter are the real ones, and an inference service is an
empty file. The quantizer, checker and scorer are the real worker loop with a made-up result.
"""

import asyncio
import contextlib
import hashlib
import importlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from pydantic import SecretStr

from modelyard import Settings
from modelyard.bus.link import Link
from modelyard.bus.streams import Stream
from modelyard.schemas import events
from modelyard.schemas.artifact import Fidelity, ModelFacts
from modelyard.schemas.profile import LatencyLevel, Profile
from modelyard.schemas.score import KindCount, Score
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import ArtifactClaimed
from modelyard.schemas.stress import StressCheck
from modelyard.serving import ListedService, Ready, ServiceSpec, process
from modelyard.stack.supervisor import local_stack
from modelyard.state import State, create_layout
from modelyard.system.processes import free_port
from modelyard.worker import Job, Service, StageRoute
from modelyard.worker.process import serve
from tests.waiting import all_acked, eventually

_FACTS = ModelFacts(
    architecture="LlamaForCausalLM",
    num_parameters=8_030_261_248,
    context_length=8192,
    kv_bytes_per_token=131_072,
    has_chat_template=True,
)
_STRESS = StressCheck(
    passed=True,
    gate_seconds=4,
    mean=1.5,
    percentiles={str(n): 1 + n / 97 for n in (5, *range(10, 100, 10), 95, 99)},
    latencies=[1 + n / 7 for n in range(5)],
    sample_reply="A reply of the usual length. " * 8,
)
_LEVELS = [
    LatencyLevel(
        batch_size=n, throughput=n / 3, latency_mean=n / 7, latency_p50=n / 7, latency_p90=n / 6
    )
    for n in (1, 2, 4, 8, 16, 32)
]
_SCORE = Score(score=0.9, count=500, kinds={kind: KindCount(judged=100) for kind in "abcde"})


class FileServing:
    def __init__(self, settings: Settings, *_: object) -> None:
        self._root = settings.home / "stubs"
        self._root.mkdir(exist_ok=True)

    async def apply(self, spec: ServiceSpec) -> None:
        self._file(spec.id).touch()

    async def wait_ready(self, *_: object) -> Ready:
        return Ready("http://127.0.0.1:9", {})

    async def services(self) -> list[ListedService]:
        names = (file.name.rsplit(".", 2) for file in self._root.iterdir())
        return [
            ListedService(ServiceId(name, int(g), int(run) or None), True) for name, g, run in names
        ]

    async def detach(self, key: str) -> None:
        """It takes no adapters."""

    async def delete(self, service: ServiceId) -> None:
        self._file(service).unlink(missing_ok=True)

    def _file(self, of: ServiceId) -> Path:
        return self._root / f"{of.key}.{of.generation}.{of.profiler_run or 0}"


@contextlib.asynccontextmanager
async def _open_stub(
    name: str, seconds: float, settings: Settings, state: State
) -> AsyncIterator[Service]:
    async def quantize(job: Job) -> events.ModelQuantized:
        await asyncio.sleep(seconds)
        record = job.record
        digest = hashlib.sha256(record.model_repo.encode()).hexdigest()[:32]
        await job.commit(ArtifactClaimed(digest=digest))
        key = await state.artifacts.join(digest, record.submission_id, record.generation)
        folder = settings.home / "artifacts" / state.installation / key
        folder.mkdir(parents=True, exist_ok=True)
        made = {"scheme": "w8a8", "bytes": 9 * 10**9, "reused": False, "fidelity": Fidelity()}
        return events.ModelQuantized(
            artifact=events.Artifact(uri=folder.as_uri(), digest=digest, key=key, **made),
            model=_FACTS,
            model_revision=digest,
            formatter=record.formatter,
            generation_params=record.generation_params,
        )

    async def check(job: Job) -> events.SubmissionDeployed:
        await asyncio.sleep(seconds)
        return events.SubmissionDeployed(
            endpoint=job.record.endpoint, stress=_STRESS, evaluations=settings.evaluations
        )

    async def profile(_: Job) -> events.ModelProfiled:
        return events.ModelProfiled(profile=Profile(latencies=_LEVELS, throughput_3p7s=7))

    async def score(_: Job) -> events.ModelScored:
        return events.ModelScored(family_friendly=_SCORE)

    routes = {
        "quantizer": [
            StageRoute(events.SubmissionCreated, "quantize", quantize, settings.quantize_jobs)
        ],
        "checker": [
            StageRoute(events.ServiceReady, "check", check, settings.check_jobs),
            StageRoute(events.ProfilerReady, "profile", profile, settings.check_jobs),
        ],
        "scorer": [StageRoute(events.SubmissionDeployed, "score", score, settings.check_jobs)],
    }
    yield Service(routes[name])


@dataclass(frozen=True)
class Stack:
    settings: Settings
    state: State
    processes: list[tuple[str, psutil.Process]]
    _resources: contextlib.AsyncExitStack

    async def start(self, names: Sequence[str], job_seconds: float = 0) -> None:
        """A process for each name, all ready."""
        logs = {}
        for name in names:
            log = self.settings.home / "logs" / f"{name}-{len(self.processes)}.log"
            child = psutil.Popen(
                [sys.executable, "-m", __spec__.name, name, str(job_seconds)],
                env=os.environ | self.settings.as_environment(),
                stdout=self._resources.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            self._resources.enter_context(child)
            self._resources.callback(child.terminate)
            self.processes.append((name, child))
            logs[child] = log
        for child, log in logs.items():
            while "Ready." not in log.read_text():
                if child.poll() is not None:
                    sys.exit(log.read_text())
                await asyncio.sleep(0.05)

    async def publish(self, subject: str, **fields: object) -> None:
        await self.state.link.jetstream.publish(subject, json.dumps(fields).encode())

    async def drained(self) -> None:
        await eventually(partial(all_acked, self.state), seconds=600)

    async def records_at_rest(self) -> None:
        """Wait until no record has been written for a while."""
        records, written = Stream(self.state.link, "KV_modelyard_records"), 0
        while written != (written := await records.last_sequence()):
            await asyncio.sleep(3)

    async def get(self, path: str) -> bytes:
        """The gateway's answer to its admin."""
        url = f"http://127.0.0.1:{self.settings.gateway_port}{path}"
        headers = {"Authorization": f"Bearer {self.settings.admin_key.get_secret_value()}"}
        async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as response:
            return await response.read()

    async def listed(self) -> int:
        """How many submissions the gateway lists, once it has read them after its start."""
        while True:
            try:
                return json.loads(await self.get("/submissions"))["total"]
            except aiohttp.ClientResponseError as error:
                if error.status != 504:
                    raise


@contextlib.asynccontextmanager
async def stubbed_stack(**given: Any) -> AsyncIterator[Stack]:
    """A nats-server with no service yet, in a home that is then removed."""
    async with contextlib.AsyncExitStack() as resources:
        home = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        own = {"home": home, "gateway_port": free_port(), "admin_key": secrets.token_hex(16)}
        settings = Settings(nats_url=None, serving="process", s3_bucket=None, **own, **given)
        local = await resources.enter_async_context(local_stack(settings, []))
        settings = settings.model_copy(update={"nats_url": SecretStr(local.nats_url)})
        link = await Link.connect(settings, local.nats_url, name="benchmark", patience=30)
        resources.push_async_callback(link.close)
        await create_layout(link, settings)
        processes = [("nats-server", psutil.Process(local.endpoints.pids["nats-server"]))]
        yield Stack(settings, await State.open(link, settings), processes, resources)


def _run_service(name: str, job_seconds: str) -> None:
    process.ProcessServing = FileServing
    if name in ("quantizer", "checker", "scorer"):
        opener = partial(_open_stub, name, float(job_seconds))
    else:
        opener = importlib.import_module(f"modelyard.services.{name}.service").open_service
    asyncio.run(serve(name, opener, Settings.load()))


if __name__ == "__main__":
    _run_service(*sys.argv[1:])
