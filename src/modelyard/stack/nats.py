"""The local stack's own nats-server: its start, and its restart after a full disk."""

import contextlib
import json
import os
import secrets
import shutil
import sys
from functools import partial
from pathlib import Path

import psutil

from modelyard.settings import Settings
from modelyard.stack.children import NATS, Children
from modelyard.stack.nats_binary import can_sync, find_nats_server
from modelyard.state.durability import CANNOT_SYNC, LOCAL_CONFIG
from modelyard.system.disk import using_folder
from modelyard.system.files import make_folder, write_private
from modelyard.system.processes import ProcessId, free_port
from modelyard.system.threads import off_loop

_FULL_BYTES, _ROOM_BYTES = 2**20, 4 * 2**20


async def start_nats(settings: Settings, children: Children) -> str:
    """Returns its URL."""
    program = await find_nats_server(settings.nats_server, settings.cache)
    port, token = free_port(), f"t{secrets.token_hex(24)}"
    config = settings.home / LOCAL_CONFIG  # a file, which keeps the token out of the process list
    # Left to itself, it never stores more than the room that the disk had at its start.
    jetstream = {"store_dir": str(settings.home / "bus"), "max_file_store": 2**50}
    if settings.nats_sync and await off_loop(partial(can_sync, program)):
        jetstream["sync_interval"] = "always"
    elif settings.nats_sync:
        sys.stderr.write(f"{program} {CANNOT_SYNC}\n")
    options = {
        "listen": f"127.0.0.1:{port}",
        "authorization": {"token": token},
        "jetstream": jetstream,
    }
    with using_folder(settings.home):
        make_folder(settings.home / "bus", 0o700)
        write_private(config, json.dumps(options, indent=2, ensure_ascii=False) + "\n")
    await off_loop(partial(children.start, NATS, [str(program), "-c", str(config)], os.environ))
    return f"nats://{token}@127.0.0.1:{port}"


class DiskWatch:
    """Most versions of nats-server write no more after a failed write, until they are restarted."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "bus"
        self._is_full = False

    async def look(self, children: Children) -> str | None:
        """What there is to tell, if anything. The supervisor starts again what this ends."""
        try:
            free = (await off_loop(partial(shutil.disk_usage, self._folder))).free
        except OSError:
            return None
        if not self._is_full and free < _FULL_BYTES:
            self._is_full = True
            return f"The disk under {self._folder} is full. Work waits until you make room."
        if self._is_full and free > _ROOM_BYTES:
            self._is_full = False
            if NATS not in children.dead():
                with contextlib.suppress(psutil.NoSuchProcess):
                    await off_loop(partial(ProcessId.of(children.pids[NATS]).end, 5))
            return f"The disk under {self._folder} has room again, so {NATS} is restarted."
        return None
