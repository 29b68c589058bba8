"""The watch over the disk of the local stack's nats-server."""

import shutil
import sys
from types import SimpleNamespace

from modelyard.stack.children import NATS, Children
from modelyard.stack.nats import DiskWatch
from modelyard.system.threads import off_loop
from tests.waiting import eventually


async def test_a_server_that_has_died_on_a_full_disk_is_left_to_the_supervisor(
    tmp_path, monkeypatch
):
    children, watch, disk = Children(tmp_path), DiskWatch(tmp_path), SimpleNamespace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    await off_loop(lambda: children.start(NATS, [sys.executable, "-S", "-c", ""], {}))
    await eventually(children.dead)
    assert "is full" in await watch.look(children)
    disk.free = 2**30
    assert "has room again" in await watch.look(children)
    assert children.dead() == [NATS]
