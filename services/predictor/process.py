"""The process's life: HTTP on the main thread, the engine on another, and how both end."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from typing import NoReturn

from aiohttp import web

from modelyard.errors import ModelyardError
from modelyard.services.predictor.options import Options
from modelyard.services.predictor.server import Server
from modelyard.system.imports import importing


def serve(listener: socket.socket, name: str, options: Options) -> None:
    """Answer on `listener` until a signal arrives or the engine fails."""
    asyncio.run(_serve(listener, Server(name, has_adapters=bool(options.adapters)), options))


async def _serve(listener: socket.socket, server: Server, options: Options) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _exit, 0, "Stopped.")
    runner = web.AppRunner(server.application(), access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    threading.Thread(target=_run_engine, args=(server, options), name="engine").start()
    await asyncio.Event().wait()


def _run_engine(server: Server, options: Options) -> None:
    started = time.monotonic()
    try:
        # Importing torch takes seconds, during which /health must answer.
        with importing():
            from modelyard.services.predictor.engine import Engine

        engine = Engine.load(options)
        server.engine = engine
        _say(f"Serving {server.name} after {time.monotonic() - started:.1f} s: {engine}.")
        engine.run()
    except ModelyardError as error:
        _exit(1, error.message)
    except BaseException as error:  # noqa: BLE001 - without its engine the server would only hang
        _write(traceback.format_exc())
        what = "The engine stopped" if server.engine else f"Cannot load {options.folder}"
        _exit(1, f"{what}: {type(error).__name__}: {error}")


def _say(sentence: str) -> None:
    _write(" ".join(sentence.split()) + "\n")


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the engine's thread
        sys.stderr.write(text)
        sys.stderr.flush()


def _exit(status: int, sentence: str) -> NoReturn:
    """End at once. There is nothing to save, and a load or a step cannot be interrupted."""
    _say(sentence)
    os._exit(status)
