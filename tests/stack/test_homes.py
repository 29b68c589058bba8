"""A home folder that is copied, moved or damaged, with a stack of nats-server alone."""

import json
import os
import shutil
import socket

import pytest

from modelyard import Settings
from modelyard.errors import PermanentError
from modelyard.schemas.service import ServiceId
from modelyard.serving.process_state import LOG, ProcessState
from modelyard.stack.children import NATS, Children
from modelyard.stack.supervisor import local_stack
from modelyard.state.endpoints import Endpoints, find_bus
from modelyard.system.processes import spawn
from modelyard.system.tasks import guarding
from tests.waiting import eventually, is_gone

pytestmark = pytest.mark.usefixtures("nats_program")
SERVICE = "services/mine/model"


def stack_in(home):
    return local_stack(Settings(home=home), services=[])


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def left(home):
    """The pids of a child and an inference service, as a killed stack leaves them."""
    (folder := home / SERVICE).mkdir(parents=True)
    (children := Children(home)).start(NATS, ["sleep", "300"], os.environ)

    def remember(process):
        ProcessState(id=ServiceId("model", 1), port=9, process=process).write(folder)

    service = spawn(["sleep", "300"], os.environ, folder / LOG, remember)
    Endpoints(nats_url="nats://127.0.0.1:9", pids=children.pids).write(home)
    yield [service.pid, children.pids[NATS]]
    service.kill()
    children.end(0)


def as_release_0_1_0_wrote_it(home):
    for file in (home / "children.json", home / SERVICE / "service.json"):
        stored = json.loads(file.read_text())
        (stored.get("process") or stored["processes"][NATS]).pop("birth")
        file.write_text(json.dumps(stored))


@pytest.mark.parametrize("is_old", [False, True])
async def test_a_copy_of_a_home_neither_ends_nor_uses_the_originals_stack(
    home, left, tmp_path, is_old
):
    if is_old:
        as_release_0_1_0_wrote_it(home)
    copy = shutil.copytree(home, tmp_path / "copy")
    assert find_bus(Settings(home=home)) == "nats://127.0.0.1:9"
    with pytest.raises(PermanentError, match="No local stack is running"):
        find_bus(Settings(home=copy))
    async with stack_in(copy) as stack:
        assert find_bus(Settings(home=copy)) == stack.nats_url
    assert not any(map(is_gone, left))


async def test_a_home_that_was_moved_ends_what_it_left(home, left, tmp_path):
    async with stack_in(home.rename(tmp_path / "moved")):
        assert all(map(is_gone, left))
    (tmp_path / "moved").rename(home)


@pytest.mark.parametrize("kept_bytes", [0, 30])
async def test_files_that_are_cut_short_stop_no_start_and_leak_no_process(home, left, kept_bytes):
    (home / "gateway.json").write_text('{"format_version": 1, "home": "file:///home", "port": 9}')
    for file in home.rglob("*.json"):
        os.truncate(file, kept_bytes)
    with pytest.raises(PermanentError, match="No local stack is running"):
        find_bus(Settings(home=home))
    async with stack_in(home) as stack, guarding(stack.supervise(print)):
        assert all(map(is_gone, left))
        os.truncate(home / "endpoints.json", kept_bytes)
        assert await eventually(lambda: Endpoints.read(home)) == stack.endpoints


async def test_the_gateway_keeps_its_port_while_that_is_free_and_a_copy_takes_another(
    home, tmp_path
):
    async def port_in(folder):
        async with stack_in(folder):
            return json.loads((folder / "gateway.json").read_text())["port"]

    first = await port_in(home)
    assert await port_in(shutil.copytree(home, tmp_path / "copy")) != first
    assert await port_in(home) == first
    with socket.create_server(("127.0.0.1", first)):
        assert await port_in(home) != first
