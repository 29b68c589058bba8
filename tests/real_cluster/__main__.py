"""Runs this folder's tests on a real node. Arguments go to pytest.

With --keep, it only starts the node. Until Ctrl-C ends that, further runs use it.
"""

import contextlib
import os
import signal
import sys
import time

from filelock import FileLock, Timeout

from tests.real_cluster import images, namespaces, programs
from tests.real_cluster.node import FOLDER
from tests.real_cluster.traces import traces

_KEPT = FOLDER / "kept"


def main(arguments):
    if os.geteuid() != 0:
        return (
            "make test-cluster needs root, to make the namespaces and cgroups of a Kubernetes "
            "node. It changes nothing outside them. Run: sudo make test-cluster"
        )
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    programs.CACHE.mkdir(parents=True, exist_ok=True)
    programs.fetch()
    images.fetch_wheels()
    try:
        with FileLock(FOLDER.with_suffix(".lock"), blocking=False):
            return _on_a_new_node(arguments)
    except Timeout:
        if not _KEPT.exists():
            return f"Another run is using the node in {FOLDER}. Wait for it to end."
        print("Using the node that was kept up.", flush=True)
        return _test(arguments)


def _on_a_new_node(arguments):
    namespaces.sweep(FOLDER)  # after a power cut
    before, status = traces(FOLDER), "Interrupted."
    with contextlib.suppress(KeyboardInterrupt), namespaces.booted(FOLDER):
        start = time.monotonic()
        if namespaces.run_beside(FOLDER, sys.executable, "-m", "tests.real_cluster.node"):
            return "The node did not start."
        print(f"The node started in {time.monotonic() - start:.0f} s.", flush=True)
        if arguments == ["--keep"]:
            _KEPT.touch()
            signal.pause()
        status = _test(arguments)
    if changes := sorted(before ^ traces(FOLDER)):
        return "\n  ".join(["The machine is not as it was before the node:", *changes])
    print(
        "The node is gone. Mounts, cgroups, processes, links and kernel parameters are as before."
    )
    return status


def _test(arguments):
    python = [FOLDER, sys.executable, "-m"]
    pytest = ["pytest", "-o", "testpaths=tests/real_cluster", "--timeout=1200", "--verbose"]
    built = namespaces.run_beside(*python, "tests.real_cluster.images")
    return built or namespaces.run_beside(*python, *pytest, *arguments)


sys.exit(main(sys.argv[1:]))
