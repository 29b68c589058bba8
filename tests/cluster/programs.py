"""The servers and tools of the cluster's tests, fetched once into the cache."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import subprocess
import time

import requests

from modelyard import Settings
from modelyard.stack.conda_forge import install
from modelyard.stack.debian import fetch_program

_KUBERNETES = ("kubernetes", ("kubernetes-server 1.34.*", "etcd"))
_PACKAGES = {
    "etcd": _KUBERNETES,
    "kube-apiserver": _KUBERNETES,
    "helm": ("helm", ("kubernetes-helm",)),
    "minio": ("minio", ("minio-server",)),
}


@functools.cache
def program(name):
    folder, specs = _PACKAGES.get(name, (name, None))
    prefix = Settings().cache / "test-servers" / folder
    file = prefix / "bin" / name
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # the caller may have a loop running
        thread.submit(asyncio.run, install(specs, prefix) if specs else _from_debian(file)).result()
    return file


async def _from_debian(file):
    """conda-forge's Prometheus comes without promtool."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(await fetch_program(file.name, "stable"))
        unfinished.chmod(0o755)
        unfinished.replace(file)


def run(name, *arguments, **options):
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(done.stderr + done.stdout)
    return done.stdout


@contextlib.contextmanager
def server(command, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def until_up(process, log, answers, seconds=180):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, requests.RequestException):
            if answers():
                return
        time.sleep(0.05)
    raise RuntimeError(f"{process.args[0]} did not come up:\n{log.read_text()[-3000:]}")
