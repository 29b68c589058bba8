"""What a node could leave behind on the machine, to be compared before and after."""

import contextlib
import os
import socket
import stat
from pathlib import Path

import psutil

from tests.real_cluster.namespaces import CGROUPS

# The kernel moves these by itself.
_RESTLESS = ("ns_last_pid", "stat_refresh", "perf_event_max_sample_rate")
_OF_A_NODE = ("modelyard-test-", "kubepods", "k8s.io", "buildah")


def traces(folder):
    """Other programs' processes and cgroups come and go, so only a node's count."""
    found = {f"mount {line}" for line in Path("/proc/mounts").read_text().splitlines()}
    found |= {f"link {name}" for _, name in socket.if_nameindex()}
    found |= {f"file {folder}"} if folder.exists() else set()
    for line in Path("/proc/cgroups").read_text().splitlines():
        found.add(f"cgroup hierarchy {line.split()[:2]}")
    found |= {f"cgroup {path}" for path, _, _ in os.walk(CGROUPS) if _is_of_a_node(path)}
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if _is_of_a_node(Path(f"/proc/{process.pid}/cgroup").read_text()):
                found.add(f"process {process.pid} {process.name()}")
    for path in (*Path("/proc/sys").rglob("*"), *Path("/sys/module").glob("*/parameters/*")):
        with contextlib.suppress(OSError):
            if path.stat().st_mode & stat.S_IWUSR and path.name not in _RESTLESS:
                found.add(f"kernel parameter {path} = {path.read_bytes()}")
    return found


def _is_of_a_node(path):
    return any(name in path for name in _OF_A_NODE)
