"""What the harness adds to each of the product's processes: ways to die, and ways to be seen.

A file in `armed/` arms the point that it is named for. The first process to get there takes the
file and kills itself. A process that holds a lease has a file in `busy/`.
"""

import asyncio
import fcntl
import functools
import os
import signal
import sys
import time
import traceback
import uuid

from nats.aio.msg import Msg

from modelyard.bus.leases import Leases
from modelyard.bus.streams import Stream
from modelyard.schemas.events import Event
from modelyard.stack import children
from modelyard.state.records import Records
from tests.chaos import clock, planted

POINTS = ("before_commit", "before_publish", "after_publish", "before_ack")
_MOST_CPU_SECONDS = 1


def install(folder, words):
    if words[0].startswith("tests."):
        return
    clock.follow(folder)
    children._LONGEST_PAUSE = 0.5  # or a service that is killed often would mostly be away
    if "service" in words:
        signal.signal(signal.SIGUSR1, _print_tasks)
        _arm(folder / "armed")
        _show_leases(folder / "busy")
        _watch_the_loop(folder / "blocked")
    for file in (folder / "planted").iterdir():
        planted.BUGS[file.name].plant()


def _arm(folder):
    def reach(point):
        try:
            (folder / point).unlink()
        except FileNotFoundError:
            return
        os.killpg(0, signal.SIGKILL)

    commit, append, ack = Records.commit, Stream.append, Msg.ack

    async def mortal_commit(self, submission_id, change, *more, **options):
        if isinstance(change, Event):
            reach("before_commit")
        return await commit(self, submission_id, change, *more, **options)

    async def mortal_append(self, subject, body, **options):
        is_event = not subject.startswith("modelyard.")
        if is_event:
            reach("before_publish")
        sequence = await append(self, subject, body, **options)
        if is_event:
            reach("after_publish")
        return sequence

    async def mortal_ack(self):
        reach("before_ack")
        await ack(self)

    Records.commit, Stream.append, Msg.ack = mortal_commit, mortal_append, mortal_ack


def _show_leases(folder):
    holding = Leases.holding

    async def shown_holding(self, name, work, **options):
        async def shown():
            (sign := folder / f"{os.getpid()}-{uuid.uuid4().hex}").touch()
            try:
                return await work()
            finally:
                sign.unlink(missing_ok=True)

        return await holding(self, name, shown, **options)

    Leases.holding = shown_holding


def _watch_the_loop(notes):
    """By its own CPU time and by the calls that wait, so that a slow machine blames nobody."""

    def note(what):
        with notes.open("a") as file:
            file.write(f"the {sys.argv[-1]} {what}\n")

    run = asyncio.Handle._run

    def timed_run(handle):
        began = time.thread_time()
        run(handle)
        if (spent := time.thread_time() - began) > _MOST_CPU_SECONDS:
            task = getattr(handle._callback, "__self__", handle)
            note(f"computed for {spent:.1f} s on its event loop, in {task}")

    def watched(call):
        @functools.wraps(call)
        def watching(*arguments):
            if asyncio._get_running_loop():
                caller = traceback.extract_stack(limit=2)[0]
                note(f"called {call.__name__} on its event loop, in {caller.name}")
            return call(*arguments)

        return watching

    flock = fcntl.flock

    def flock_unless_free(file, how):
        try:
            return flock(file, how | fcntl.LOCK_NB)
        except BlockingIOError:
            return (flock if how & fcntl.LOCK_NB else watched(flock))(file, how)

    asyncio.Handle._run, fcntl.flock = timed_run, flock_unless_free
    time.sleep, os.fsync = watched(time.sleep), watched(os.fsync)


def _print_tasks(*_):
    """Where each task waits, into the service's log. A run that goes wrong asks for this."""
    for task in asyncio.all_tasks() if asyncio._get_running_loop() else ():
        places, waiter = [], task.get_coro()
        while frame := getattr(waiter, "cr_frame", None):
            places.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
            waiter = waiter.cr_await
        print("task:", " > ".join(places), file=sys.stderr)
