"""For a command that starts a local stack of its own if it finds none."""

import contextlib
import os
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from modelyard.cli.output import say
from modelyard.errors import BlockedError, BusyError
from modelyard.services import NAMES

if TYPE_CHECKING:
    from modelyard.settings import Settings


class FoundStack(NamedTuple):
    settings: "Settings"
    is_own: bool
    """It stops with the command."""


@contextlib.asynccontextmanager
async def some_stack(
    settings: "Settings", services: Sequence[str] = NAMES
) -> AsyncIterator[FoundStack]:
    """The installation that the settings name, else the running local stack, else a new one."""
    from modelyard.client.login import find_gateway
    from modelyard.serving.backends import check_devices
    from modelyard.stack.runs import Runs
    from modelyard.stack.supervisor import local_stack, until_stack_is_up
    from modelyard.state.endpoints import Endpoints
    from modelyard.system.tasks import guarding

    if settings.nats_url is not None or find_gateway(settings) is not None:
        yield FoundStack(settings, is_own=False)
        return
    settings = without_gateway()
    if not (is_up := Endpoints.read(settings.home) is not None):
        say("Getting the local stack ready.")
    joining = Runs.joined(settings.home, alone=services != NAMES and not is_up)
    async with joining as runs, contextlib.AsyncExitStack() as resources:
        try:
            stack = await resources.enter_async_context(local_stack(settings, services))
        except BusyError:
            stack = None
        if stack is None:
            await until_stack_is_up(settings.home)
            yield FoundStack(settings, is_own=False)
            return
        if "deployer" in services:
            if (devices := await check_devices(settings)).result == "failed":
                raise BlockedError("cannot_serve", devices.message)
            say(devices.message)
        async with guarding(stack.supervise(say)):
            try:
                yield FoundStack(settings, is_own=True)
            except Exception:
                await runs.others_ended(say)
                raise
            await runs.others_ended(say)


def without_gateway() -> "Settings":
    """The settings of a stack or a service, which is no gateway's client, nor are its children."""
    from modelyard.settings import Settings

    for name in [name for name in os.environ if name.upper() in ("MODELYARD_URL", "MODELYARD_KEY")]:
        del os.environ[name]
    return Settings.load(url=None, key=None)


async def until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """Do the work, and cancel it on the first signal to stop. True if one came."""
    import asyncio
    import signal

    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return task.cancelled()
