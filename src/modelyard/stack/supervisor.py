"""The local stack: a nats-server and each service, as supervised processes."""

import asyncio
import contextlib
import fcntl
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NoReturn, TypeVar

from pydantic import BaseModel, Field, SecretStr, ValidationError

from modelyard.bus.link import Link, ping_subject
from modelyard.errors import BusyError, PermanentError, TemporaryError
from modelyard.serving.process import end_all
from modelyard.settings import Settings
from modelyard.stack.children import NATS, Children
from modelyard.stack.nats import DiskWatch, start_nats
from modelyard.stack.runs import lock_file
from modelyard.state import create_layout
from modelyard.state.endpoints import Endpoints
from modelyard.state.keys import new_secret
from modelyard.system.files import write_private
from modelyard.system.processes import free_port
from modelyard.system.tasks import guarded
from modelyard.system.threads import off_loop

T = TypeVar("T")

_GATEWAY = "gateway"
_START_SECONDS = 180


class _KeptPort(BaseModel):
    format_version: Literal[1] = 1
    home: str
    """So that a copy of the folder leaves the port to the original."""
    port: int = Field(gt=0, lt=2**16)


class LocalStack:
    """A stack that is ready. `supervise` keeps it so."""

    def __init__(self, settings: Settings, children: Children, nats_url: str) -> None:
        self.nats_url = nats_url
        self._settings = settings
        self._children = children
        self._disk = None if settings.nats_url else DiskWatch(settings.home)

    @property
    def endpoints(self) -> Endpoints:
        pids, key = self._children.pids, self._settings.admin_key
        if _GATEWAY not in pids or key is None:
            return Endpoints(nats_url=self.nats_url, pids=pids)
        url = _gateway_url(self._settings)
        return Endpoints(
            nats_url=self.nats_url, gateway_url=url, admin_key=key.get_secret_value(), pids=pids
        )

    async def supervise(self, say: Callable[[str], object]) -> NoReturn:
        while True:
            await asyncio.sleep(0.1)
            if self._disk and (news := await self._disk.look(self._children)):
                say(news)
            obituaries = []
            with contextlib.suppress(OSError):  # a full disk is no reason to stop the stack
                if self._children.dead():
                    obituaries = await off_loop(self._children.restart_dead)
                self.endpoints.write(self._settings.home)
            for obituary in obituaries:
                say(f"{obituary} It has been started again.")


@contextlib.asynccontextmanager
async def local_stack(settings: Settings, services: Sequence[str]) -> AsyncIterator[LocalStack]:
    """Start the stack, and leave no process behind. Raises BusyError if one runs in this home."""
    with _sole_owner(settings.home):
        children = Children(settings.home)
        grace = settings.stop_grace_seconds + 10

        def stop() -> None:
            Endpoints.remove(settings.home)
            children.end(grace, keep=[NATS])  # the services hand their jobs back over the bus
            end_all(settings.home)
            children.end(grace)

        try:
            await off_loop(stop)  # whatever a killed stack has left
            settings = _with_gateway(settings)
            url = await _start(settings, children, services)
            stack = LocalStack(settings, children, url)
            stack.endpoints.write(settings.home)
            yield stack
        finally:
            await off_loop(stop)


async def until_stack_is_up(home: Path) -> None:
    """Give a stack that another process is starting the time to become ready."""
    for _ in range(_START_SECONDS * 10):
        if Endpoints.read(home) is not None:
            return
        await asyncio.sleep(0.1)


@contextlib.contextmanager
def _sole_owner(home: Path) -> Iterator[None]:
    with lock_file(home, "stack") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError("stack_running", f"A local stack already runs in {home}.") from None
        yield


def _with_gateway(settings: Settings) -> Settings:
    """Chosen once, so that a gateway that is started again has the same address and key."""
    port = settings.gateway_port or _kept_port(settings.home)
    key = settings.admin_key or SecretStr(new_secret())
    return settings.model_copy(update={"gateway_port": port, "admin_key": key})


def _kept_port(home: Path) -> int:
    """That of the last start while it is free, so that bookmarks and endpoints go on working."""
    file, place, wanted = home / "gateway.json", home.resolve().as_uri(), 0
    with contextlib.suppress(FileNotFoundError, ValidationError):
        kept = _KeptPort.model_validate_json(file.read_bytes())
        wanted = kept.port if kept.home == place else 0
    if (port := free_port(wanted)) != wanted:
        write_private(file, _KeptPort(home=place, port=port).model_dump_json())
    return port


def _gateway_url(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.gateway_host, settings.gateway_host)
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.gateway_port}"


async def _start(settings: Settings, children: Children, services: Sequence[str]) -> str:
    url = settings.nats_url.get_secret_value() if settings.nats_url else None
    url = url or await start_nats(settings, children)
    own = settings.model_copy(update={"nats_url": SecretStr(url)})
    for name in services:
        environment = os.environ | own.as_environment()
        if name != _GATEWAY:
            del environment["MODELYARD_ADMIN_KEY"]  # or each model's server would inherit it
        command = [sys.executable, "-P", "-m", "modelyard", "service", name]
        await off_loop(partial(children.start, name, command, environment))
    await guarded(_until_ready(settings, url, services), _none_dies(children))
    return url


async def _until_ready(settings: Settings, url: str, services: Sequence[str]) -> None:
    link = await _retried(partial(Link.connect, settings, url, name="modelyard-up", patience=30))
    try:
        await create_layout(link, settings)
        for name in services:
            ping = partial(link.request, ping_subject(name), seconds=1)
            await _retried(partial(link.patiently, ping))
    finally:
        await link.close()


async def _retried(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        with contextlib.suppress(TemporaryError):
            return await call()
        await asyncio.sleep(0.05)


async def _none_dies(children: Children) -> NoReturn:
    for _ in range(_START_SECONDS * 10):
        await asyncio.sleep(0.1)
        for name in children.dead():
            raise PermanentError(
                "stack_failed", f"The local stack did not start: {children.obituary(name)}"
            )
    raise TemporaryError(
        "stack_failed",
        f"The local stack was not ready after {_START_SECONDS} s. See the home folder's logs/.",
    )
