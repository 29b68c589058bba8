"""What each release has left in releases/, and a stack that runs on a home folder."""

import contextlib
import json
import tarfile
from pathlib import Path

import aiohttp

from modelyard import Settings
from modelyard.stack.supervisor import local_stack
from modelyard.system.processes import free_port
from tests.gateway.harness import Caller
from tests.yard import Yard

RELEASES = sorted(Path(__file__).parent.glob("releases/*/"))
NEVER = 10**10


def unpack(release, home):
    """Returns what the release saw in this home folder, and the secrets of its keys."""
    with tarfile.open(release / "home.tar.xz") as archive:
        archive.extractall(home, filter="data")
    return json.loads((release / "contents.json").read_text())


@contextlib.asynccontextmanager
async def running(home, **settings):
    """The local stack's own nats-server on `home`, and a Yard in which to start the services."""
    settings = {"gateway_port": free_port(), "teardown_grace_seconds": NEVER} | settings
    async with (
        local_stack(Settings(home=home, **settings), []) as stack,
        Yard(stack.nats_url, home, **settings) as yard,
    ):
        yield yard


@contextlib.asynccontextmanager
async def calling(yard, key):
    async with aiohttp.ClientSession() as session:
        yield Caller(session, f"http://127.0.0.1:{yard.settings.gateway_port}", key)
