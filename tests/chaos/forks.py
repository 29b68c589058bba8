"""A fork server with the product preloaded, so that a killed process is back in a moment.

After `divert`, `subprocess.Popen` asks the server for every `python -m modelyard...`. The child is
a real process, with its own session, files, variables and line in the process list.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

SOCKET, FOLDER = "CHAOS_FORKS", "CHAOS_FOLDER"
_MODULES = (
    "modelyard",
    "modelyard.services.predictor",
    "modelyard.serving.kubernetes.downloader",
    "tests.chaos.weights",
)
_LAZY = (
    "peft",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
)
_ROOM_FOR_WORDS = " " * 4096
_Popen = subprocess.Popen


@contextlib.contextmanager
def fork_server(folder):
    """The server ends all its children when the harness ends, however that happens."""
    os.environ[SOCKET] = str(folder / "forks")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.environ[SOCKET])
        listener.listen(64)
        command = [sys.executable, "-m", __name__, str(listener.fileno()), _ROOM_FOR_WORDS]
        server = _Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True
        )
    divert()
    with server:
        yield


def divert():
    class Diverting(_Popen):
        def __new__(cls, args, *_, **options):
            words = [] if isinstance(args, str) else [str(word) for word in args]
            if "-m" in words[:-1] and words[words.index("-m") + 1] in _MODULES:
                return Forked(words, **options)
            return super().__new__(cls)

    subprocess.Popen = Diverting


def running(folder):
    """The words after `-m` of each living child, by its pid."""
    found = {}
    for file in list((folder / "running").glob("[0-9]*")):
        with contextlib.suppress(FileNotFoundError, ValueError):
            found[int(file.name)] = json.loads(file.read_text())
    return found


def ended(folder):
    """The exit status and the words of each child that has ended."""
    return [json.loads(line) for line in (folder / "ended").read_text().splitlines()]


class Forked:
    """As much of `Popen` as the product and the tests use."""

    def __init__(self, args, *, stdout, stdin=None, env=None, cwd=None, **_):
        self.args, self.returncode, self._lock = args, None, threading.Lock()
        reading, writing = os.pipe()
        self.stdin = os.fdopen(writing, "wb")
        request = {"words": args, "env": dict(env or os.environ), "cwd": str(cwd or Path.cwd())}
        self._line = socket.socket(socket.AF_UNIX)
        self._line.connect(os.environ[SOCKET])
        socket.send_fds(self._line, [b"!"], [reading, stdout.fileno()])
        self._line.sendall(json.dumps(request).encode() + b"\n")
        os.close(reading)
        if stdin != subprocess.PIPE:
            self.stdin.close()
        self.pid = self._number()

    def poll(self):
        is_told = self.returncode is None and not self._lock.locked()
        return self.wait() if is_told and _readable([self._line], 0) else self.returncode

    def wait(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._number()
                self._line.close()
        return self.returncode

    def kill(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _number(self):
        if not (told := self._line.recv(8, socket.MSG_WAITALL)):
            raise ChildProcessError("the fork server has ended")
        return int(told)


def _readable(files, seconds=None):
    poller = select.poll()
    for file in files:
        poller.register(file, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(seconds)]


def _tell(line, number):
    with contextlib.suppress(OSError):  # whoever asked may have been killed
        line.sendall(b"%8d" % number)


def _preload():
    import modelyard

    for module in pkgutil.walk_packages(modelyard.__path__, "modelyard."):
        if not module.name.endswith("__main__"):
            with contextlib.suppress(ImportError):  # such as an extra that is not installed
                importlib.import_module(module.name)
    for name in (*_LAZY, "tests.chaos.mortal", "tests.tiny_models"):
        importlib.import_module(name)
    gc.freeze()


def _serve(listener):
    """Returns only in a child, with what that is to run."""
    children = {}
    while sys.stdin.fileno() not in (ready := _readable([sys.stdin, listener, *children])):
        for handle in children.keys() & ready:
            _bury(*children.pop(handle))
            os.close(handle)
        if listener.fileno() not in ready:
            continue
        line = listener.accept()[0]
        files = socket.recv_fds(line, 1, 2)[1]
        with line.makefile("rb") as text:
            request = text.readline()
        if request.endswith(b"\n"):
            request = json.loads(request)
            if (pid := os.fork()) == 0:
                for handle, (_, other, _) in children.items():
                    os.close(handle)
                    other.close()
                listener.close()
                return _become(request, line, *files)
            children[os.pidfd_open(pid)] = pid, line, request
        for file in files:
            os.close(file)
    for pid, *_ in children.values():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def _bury(pid, line, request):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    folder = Path(request["env"][FOLDER])
    with contextlib.suppress(FileNotFoundError):
        with (folder / "ended").open("r+") as file:  # never made anew, in a run that is over
            file.seek(0, os.SEEK_END)
            file.write(json.dumps([status, _own_words(request)]) + "\n")
        (folder / "running" / str(pid)).unlink()
    _tell(line, status)
    line.close()


def _own_words(request):
    return request["words"][request["words"].index("-m") + 1 :]


def _become(request, line, stdin, output):
    os.setsid()
    for source, target in ((stdin, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(stdin)
    os.close(output)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    words = _own_words(request)
    _show([sys.executable, "-m", *words])
    _tell(line, os.getpid())
    line.close()
    if request["words"][0] != sys.executable and not os.read(0, 16):
        os._exit(0)  # as the shell ends, which `spawn` has wait for a line
    Path(os.environ[FOLDER], "running", str(os.getpid())).write_text(json.dumps(words))
    return words


def _show(words):
    """Write over the server's own arguments, which is what the process list reads."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    shown = "\0".join(words).encode()[: end - start - 1]
    ctypes.memmove(start, shown.ljust(end - start, b"\0"), end - start)


def _main():
    from tests.chaos import clock

    clock.install()  # before any module can take the true clock for itself
    _preload()
    from tests.chaos import mortal

    sys.argv[:] = _serve(socket.socket(fileno=int(sys.argv[1])))
    divert()
    mortal.install(Path(os.environ[FOLDER]), sys.argv)
    runpy.run_module(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
