import os
import sys
from pathlib import Path

import aiohttp
import pytest

from modelyard.inference import routing
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.deployer import sleeping
from modelyard.serving.backends import open_serving
from modelyard.system.processes import free_port
from tests import records
from tests.artifacts import finish_in
from tests.gateway.harness import ADMIN, Caller
from tests.inference.tiny_tokenizers import tokenizer_files
from tests.waiting import eventually


class Farm:
    """A gateway, a deployer, a deleter and a manager. The test plays quantizer and checker."""

    def __init__(self, yard, session):
        self.yard, self.session = yard, session

    async def start(self, **settings):
        self.settings = {"engine": "vllm", "max_backoff_seconds": 0.2} | settings
        await self.start_gateway()
        self.replicas = await self.yard.start_all("deployer", "deleter", "manager", **self.settings)

    async def start_gateway(self):
        port = free_port()
        own = {"gateway_port": port, "admin_key": ADMIN}
        self.gateway = await self.yard.start("gateway", **self.settings | own)
        self.admin = Caller(self.session, f"http://127.0.0.1:{port}", ADMIN)

    async def submit(self, name, weights="abc", tokens=100, **fields):
        state = self.yard.state
        key = await state.artifacts.join(weights, name, 1)
        await finish_in(self.yard, key, tokenizer_files())
        made = records.quantized(
            artifact=records.ARTIFACT.model_copy(update={"digest": weights, "key": key}),
            model=records.FACTS.model_copy(update={"context_length": 8192}),
            generation_params=GenerationParams(
                max_input_tokens=tokens, max_output_tokens=10, best_of=1
            ),
        )
        await state.records.create(records.pending(name, **fields))
        await state.records.commit(name, made)

    async def deploy(self, name, weights="abc", evaluations=(), **fields):
        await self.submit(name, weights, **fields)
        return await self.pass_the_check(name, evaluations)

    async def pass_the_check(self, name, evaluations=()):
        await self.yard.until(name, lambda record: record.stage == "check")
        checked = records.checked().model_copy(update={"evaluations": evaluations})
        return await self.yard.state.records.commit(name, checked)

    async def post(self, record, prompt="Hello", **fields):
        body = {"model": record.submission_id, "prompt": str(prompt)} | fields
        return await self.session.post(f"{record.endpoint}/v1/completions", json=body)

    async def ask(self, record, prompt="Hello"):
        async with await self.post(record, prompt) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def weights_of(self, record):
        return (await self.ask(record))["choices"][0]["text"]

    async def services(self):
        async with open_serving(self.yard.settings, self.yard.state.installation) as serving:
            return await serving.services()

    async def running(self):
        return sum(service.alive for service in await self.services())

    async def until_there_are(self, count):
        async def there_are():
            return len(await self.services()) == count

        await eventually(there_are)

    async def until_none_runs(self):
        async def none_runs():
            return await self.running() == 0

        await eventually(none_runs)

    async def asleep(self, name):
        return await self.yard.until(name, lambda record: record.is_asleep)


@pytest.fixture
async def farm(yard, tmp_path, monkeypatch):
    program = tmp_path / "bin" / "vllm"
    program.parent.mkdir(exist_ok=True)
    source = Path(__file__).with_name("telling_vllm.py").read_text()
    program.write_text(f"#!{sys.executable} -S\n{source}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(routing, "MARK_SECONDS", 0.1)
    monkeypatch.setattr(sleeping, "QUIET_SECONDS", 1)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=90)) as session:
        yield Farm(yard, session)


@pytest.fixture
def slow(tmp_path):
    """A prompt that is being answered for as long as this file exists."""
    (file := tmp_path / "slow").touch()
    return file
