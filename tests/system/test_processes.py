import os
import signal

import psutil
import pytest

from modelyard.system.processes import ProcessId, free_port, spawn
from tests.waiting import eventually, is_gone


def test_ports_that_are_picked_together_differ():
    assert len({free_port() for _ in range(1000)}) == 1000


async def test_a_group_without_its_leader_is_ended_only_if_it_writes_to_our_log(tmp_path):
    ids, log = [], tmp_path / "log"
    spawn(["sh", "-c", "trap '' TERM; sleep 300 & wait"], os.environ, log, ids.append)
    (leader,) = ids
    (child,) = await eventually(psutil.Process(leader.pid).children)
    os.kill(leader.pid, signal.SIGKILL)
    await eventually(lambda: is_gone(leader.pid))
    assert leader.end(0, tmp_path / "another-log")
    assert not is_gone(child.pid)
    assert leader.end(0.05, log)
    assert is_gone(child.pid)


@pytest.fixture
def sleeper(tmp_path):
    ids = []
    child = spawn(["sleep", "300"], os.environ, tmp_path / "log", ids.append)
    yield ids[0]
    child.kill()


@pytest.mark.parametrize("step", [5, -5, 86_400])
@pytest.mark.parametrize("fields", [{"pid", "started"}, None], ids=["from 0.1.0", "new"])
def test_a_process_is_still_known_and_ended_after_a_clock_step(
    sleeper, tmp_path, monkeypatch, step, fields
):
    stored, before = sleeper.model_dump_json(include=fields), psutil.Process.create_time
    monkeypatch.setattr(psutil.Process, "create_time", lambda process: before(process) + step)
    assert ProcessId.model_validate_json(stored).is_alive(tmp_path / "log")
    assert ProcessId.model_validate_json(stored).end(5, tmp_path / "log")
    assert is_gone(sleeper.pid)


def test_a_stranger_with_the_pid_and_the_start_time_of_an_earlier_boot_is_left(sleeper, tmp_path):
    earlier = sleeper.model_copy(update={"birth": f"earlier-{sleeper.birth}"})
    assert earlier.end(0, tmp_path / "our-log")
    assert not is_gone(sleeper.pid)


def test_a_process_is_still_known_when_its_log_is_deleted(sleeper, tmp_path):
    (tmp_path / "log").unlink()
    assert sleeper.is_alive(tmp_path / "log")
