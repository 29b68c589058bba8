import os
import signal

import psutil

from modelyard.system.processes import free_port, spawn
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
