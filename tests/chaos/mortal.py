"""Runs a real service that can be made to die at an exact point: `python -m ... FOLDER NAME`.

A file in FOLDER arms the point that it is named for. The first process to get there takes the
file and kills itself. With a file `deleter_lies`, no live service is ever really deleted.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

POINTS = ("before_commit", "before_publish", "after_publish", "before_ack")


def install(folder):
    from nats.aio.msg import Msg

    from modelyard.bus.streams import Stream
    from modelyard.schemas.events import Event
    from modelyard.state.records import Records

    def reach(point):
        try:
            (folder / point).unlink()
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    commit, append, ack = Records.commit, Stream.append, Msg.ack

    async def mortal_commit(self, submission_id, change):
        if isinstance(change, Event):
            reach("before_commit")
        return await commit(self, submission_id, change)

    async def mortal_append(self, subject, body, *, message_id):
        is_event = not subject.startswith("modelyard.")
        if is_event:
            reach("before_publish")
        sequence = await append(self, subject, body, message_id=message_id)
        if is_event:
            reach("after_publish")
        return sequence

    async def mortal_ack(self):
        reach("before_ack")
        await ack(self)

    Records.commit, Stream.append, Msg.ack = mortal_commit, mortal_append, mortal_ack


def make_the_deleter_lie():
    from modelyard.serving.process import ProcessServing

    delete = ProcessServing.delete

    async def delete_only_profilers(self, service):
        if service.is_profiler:
            await delete(self, service)

    ProcessServing.delete = delete_only_profilers


def print_tasks(*_):
    """Where each task waits, into the service's log. A run that goes wrong asks for this."""
    for task in asyncio.all_tasks():
        places, waiter = [], task.get_coro()
        while frame := getattr(waiter, "cr_frame", None):
            places.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
            waiter = waiter.cr_await
        print("task:", " > ".join(places), file=sys.stderr)


if __name__ == "__main__":
    from modelyard.cli import main

    signal.signal(signal.SIGUSR1, print_tasks)
    install(Path(sys.argv[1]))
    if Path(sys.argv[1], "deleter_lies").exists():
        make_the_deleter_lie()
    sys.argv[1:] = ["service", sys.argv[2]]
    main()
