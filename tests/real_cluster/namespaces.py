"""The node's namespaces and cgroups, which end with their owner, however that ends.

A keeper in a session of its own waits for the node's process 1, and then sweeps up. Process 1
reads a pipe that only the owner holds. When it ends, the kernel ends every other process of the
node, and the mounts and links go with them.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.real_cluster import programs
from tests.releases.history import ROOT

ADDRESS = "10.244.0.1"
SERVICES = "10.96.0.0/16"
CGROUPS = Path("/sys/fs/cgroup")
_IS_V2 = (CGROUPS / "cgroup.controllers").exists()


@contextlib.contextmanager
def booted(folder):
    """A node with nothing running yet, whose files are all in `folder`."""
    folder.mkdir(parents=True)
    (folder / "cgroups").write_text("\n".join(map(str, _new_cgroups(folder))))
    with subprocess.Popen(
        [sys.executable, "-m", __name__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        start_new_session=True,
    ) as keeper:
        try:
            if not keeper.stdout.readline():
                raise RuntimeError("The node did not boot. The lines above say why.")
            unshare, first, *others = psutil.Process(keeper.pid).children(recursive=True)
            for group in _cgroups(folder):
                for process in (unshare, first, *others):
                    (group / "system/cgroup.procs").write_text(str(process.pid))
            (folder / "pid").write_text(str(first.pid))
            yield
        finally:
            keeper.stdin.close()
            keeper.wait()


def run_beside(folder, *command):
    """Run a command among the node's processes and on its network, with this machine's files."""
    environment = {
        "PATH": os.pathsep.join(map(str, [Path(sys.executable).parent, *programs.folders()]))
        + ":/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": folder,
        "TMPDIR": folder / "var/tmp",
        "KUBECONFIG": folder / "kubeconfig",
        "MODELYARD_CACHE": programs.CACHE.parent,
        "MODELYARD_TEST_NODE": folder,
        "AWS_EC2_METADATA_DISABLED": "true",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    kept = ("LANG", "TERM", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment |= {name: os.environ[name] for name in kept if name in os.environ}
    enter = ["nsenter", "--target", (folder / "pid").read_text(), "--net", "--pid"]
    return subprocess.run(
        [*enter, "unshare", "--mount-proc", *command],
        cwd=ROOT,
        env=environment,
        preexec_fn=lambda: _join(group / "system" for group in _cgroups(folder)),
        check=False,
    ).returncode


def on_node(*command):
    """The command line that runs `command` in the node's own Debian, from beside it."""
    return ["nsenter", "--target=1", "--mount", "--uts", "--ipc", "--cgroup", *map(str, command)]


def _new_cgroups(folder):
    name = f"modelyard-test-{programs.digest(folder)}"
    if _IS_V2:  # where a group that holds processes can hand no controller down
        return [CGROUPS / name]
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return [
        CGROUPS / controllers.removeprefix("name=") / own.lstrip("/") / name
        for _, controllers, own in lines
        if controllers
    ]


def _cgroups(folder):
    with contextlib.suppress(FileNotFoundError):
        return list(map(Path, (folder / "cgroups").read_text().splitlines()))
    return []


def _join(groups):
    for group in groups:
        (group / "cgroup.procs").write_text("0")


def _make_cgroup(group):
    group.mkdir(exist_ok=True)
    for name in ("cpuset.cpus", "cpuset.mems"):
        if not _IS_V2 and (group / name).exists():
            (group / name).write_text((group.parent / name).read_text())


def sweep(folder):
    for group in _cgroups(folder):
        for below, _, _ in os.walk(group, topdown=False):
            Path(below).rmdir()
    if folder.exists():
        shutil.rmtree(folder)


def _keep(folder):
    try:
        for group in _cgroups(folder):
            _make_cgroup(group)
            _make_cgroup(group / "system")
        private = ("--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid", "--kill-child")
        boot = [Path(__file__).with_name("boot.sh"), programs.node_system(), programs.CACHE.parent]
        subprocess.run(
            ["unshare", *private, "sh", *boot, folder, ADDRESS, SERVICES],
            preexec_fn=lambda: _join(_cgroups(folder)),
            check=False,
        )
    finally:
        sweep(folder)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]))
