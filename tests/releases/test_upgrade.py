"""The order of docs/upgrading.md, from the real 0.1.0."""

import asyncio
import contextlib
import json
import re
import subprocess
from collections import Counter

import aiohttp
import psutil
import pytest

from modelyard.schemas.service import ServiceId
from modelyard.services import NAMES
from modelyard.system.processes import free_port
from modelyard.system.tasks import stop
from tests.gateway.harness import ADMIN, HELLO, Caller
from tests.releases.history import PINNED, ROOT, install, unpack
from tests.stack_process import Home
from tests.waiting import eventually, is_gone
from tests.yard import QUICK, Yard

PAGE = (ROOT / "docs/upgrading.md").read_text()
STOP_FIRST = re.search(r"component in \((.*?)\)", PAGE)[1].split(",")
SHORT = {"max_input_tokens": 32, "max_output_tokens": 8, "best_of": 1, "stopping_words": []}


@pytest.fixture
def old(nats_server, tmp_path):
    """A home folder whose commands are those of 0.1.0."""
    home = Home(tmp_path / "home", nats_url=nats_server.url, gateway_port=free_port(), **QUICK)
    site = install(PINNED["0.1.0"]["commit"], tmp_path)
    home.environment |= {"PYTHONPATH": str(site), "MODELYARD_ADMIN_KEY": ADMIN}
    yield home
    home.close()


class Chatter:
    """Chats without a pause, through whichever gateway is the current one."""

    def __init__(self, caller):
        self.caller, self.statuses = caller, Counter()
        self.turn = asyncio.Lock()
        self.task = asyncio.create_task(self._chat())

    async def _chat(self):
        while True:
            async with self.turn:
                answer = await self.caller.send("POST", "/models/deployed/chat", HELLO)
            self.statuses[answer.status] += 1
            await asyncio.sleep(0.05)  # which leaves the cores to the others

    async def is_answered(self):
        enough = self.statuses.total() + 2
        await eventually(lambda: self.task.done() or self.statuses.total() >= enough)
        assert not self.task.done(), self.task.exception()
        assert set(self.statuses) == {200}


def predictors(home):
    """Each inference service's process, by the id that it serves."""
    files = home.path.glob("services/*/*/service.json")
    states = (json.loads(file.read_text()) for file in files)
    return {state["id"]["submission_id"]: state["process"]["pid"] for state in states}


async def ended(processes):
    for process in processes:
        process.terminate()
    await eventually(lambda: all(process.poll() is not None for process in processes))


async def test_models_serve_and_work_goes_on_through_an_upgrade_from_0_1_0(
    old, nats_server, tiny_llama
):
    assert (await old.run("--version")).stdout == "modelyard 0.1.0\n"
    assert sorted([*STOP_FIRST, "gateway"]) == sorted(NAMES)
    services = {name: old.spawn("service", name) for name in NAMES}
    async with contextlib.AsyncExitStack() as resources:
        session = await resources.enter_async_context(aiohttp.ClientSession())
        port = old.environment["MODELYARD_GATEWAY_PORT"]
        admin = Caller(session, f"http://127.0.0.1:{port}", ADMIN)

        async def is_up():
            with contextlib.suppress(aiohttp.ClientConnectionError):
                return await admin.get("/me")

        async def submit(name):
            sets = [f"--set={k}={json.dumps(v)}" for k, v in SHORT.items()]
            await old.run("submit", tiny_llama, f"--set=submission_id={name}", *sets)

        async def is_deployed():
            record = await admin.get("/models/deployed")
            assert record["status"] != "failed", record["error"]
            return record["status"] == "deployed" and record

        await eventually(is_up)
        await submit("deployed")
        before = await eventually(is_deployed)
        assert "service" not in before  # so this is not the present code
        chatter = Chatter(admin)
        resources.push_async_callback(stop, [chatter.task])
        submitting = asyncio.create_task(submit("starting"))
        await eventually(lambda: "starting" in predictors(old))
        pids = predictors(old)
        psutil.Process(pids["starting"]).suspend()  # so that 0.1.0 cannot finish its deploy stage
        await submitting

        await ended([services[name] for name in STOP_FIRST])
        await chatter.is_answered()
        assert (await admin.get("/models/starting"))["stage"] == "deploy"
        psutil.Process(pids["starting"]).resume()

        yard = await resources.enter_async_context(Yard(nats_server.url, old.path))
        await yard.start_all(*STOP_FIRST, orphan_grace_seconds=0)
        second = await yard.until("starting", lambda record: record.status != "pending")
        assert (second.status, second.generation) == ("deployed", 1)
        assert (await admin.post("/models/starting/chat", HELLO))["model_output"]
        await chatter.is_answered()

        port = free_port()
        await yard.start("gateway", gateway_port=port, admin_key=ADMIN)
        async with chatter.turn:
            chatter.caller = admin.at(f"http://127.0.0.1:{port}")
        await ended([services["gateway"]])
        await chatter.is_answered()
        await stop([chatter.task])

        users = yard.state.services.table
        for name, pid in pids.items():
            usage = await eventually(lambda name=name: users.get(name))
            assert (usage.id, list(usage.users)) == (ServiceId(name, 1), [name])
            assert not is_gone(pid)
        assert predictors(old) == pids
        assert (await yard.client.status("deployed")).endpoint == before["endpoint"]
        assert "service.lost" not in await yard.subjects()

        assert (await old.run("teardown", "deployed", "--wait", "--json")).json[
            "status"
        ] == "torndown"
        await yard.client.teardown("starting", wait=True)
        assert all(map(is_gone, pids.values()))
        assert (old.processes(), old.artifacts(), predictors(old)) == ([], [], {})
        assert [entry async for entry in users.entries()] == []


def test_a_shallow_clone_is_told_how_to_get_the_release(tmp_path):
    clone = ["git", "clone", "--quiet", "--bare", "--depth=1", ROOT.as_uri(), tmp_path / "clone"]
    subprocess.run(clone, check=True)
    with pytest.raises(LookupError, match="git fetch --unshallow"):
        unpack(PINNED["0.1.0"]["commit"], tmp_path / "source", tmp_path / "clone")
