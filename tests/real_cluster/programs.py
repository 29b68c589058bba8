"""The programs of the node, fetched once into the cache. Nothing is installed on the machine."""

import asyncio
import hashlib
import shutil
import subprocess
import sys

from modelyard import Settings
from modelyard.stack import conda_forge, debian
from tests import real_model
from tests.cluster.programs import program

CACHE = Settings().cache.expanduser().absolute() / "test-cluster"
REAL_MODEL = CACHE / "real-model"
_NODE = (
    *("containerd", "runc", "containernetworking-plugins", "iptables", "iproute2", "mount"),
    *("docker-registry", "buildah", "netavark", "catatonit", "nats-server"),
)
_PYTHON = ("python3-venv", "python-is-python3", "libstdc++6", "passwd", "ca-certificates")

_SUITES = {(3, 11): "bookworm", (3, 13): "trixie"}


def fetch():
    if sys.version_info[:2] not in _SUITES:
        sys.exit(
            "The images get Debian's Python and wheels from this one, which must therefore be "
            "3.11 or 3.13. Remove .venv, and run: make PYTHON=python3.11 test-cluster"
        )
    python_system()
    node_system()
    folders()
    if not (REAL_MODEL / "model.safetensors").exists():
        REAL_MODEL.unlink(missing_ok=True)
        REAL_MODEL.symlink_to(real_model.download())


def node_system():
    """The root folder of the node's own Debian."""
    return _debian("trixie", _NODE)


def python_system():
    """A Debian with Python, in place of the image python:3.11-slim."""
    return _debian(_SUITES[sys.version_info[:2]], _PYTHON)


def folders():
    """Those that hold Kubernetes' servers, MinIO, helm, kubectl and CoreDNS."""
    prefix = CACHE / "conda-forge"
    asyncio.run(conda_forge.install(["coredns", "kubernetes-client 1.34.*"], prefix))
    return [prefix / "bin", *(program(name).parent for name in ("etcd", "minio", "helm"))]


def digest(*things):
    return hashlib.sha256(repr(things).encode()).hexdigest()[:12]


def _debian(suite, packages):
    root = CACHE / f"{suite}-{digest(packages)}"
    if root.exists():
        return root
    print(f"Making a Debian {suite} in {root}, once.", flush=True)
    tools, unfinished = CACHE / "mmdebstrap", root.with_suffix(".unfinished")
    for folder in (tools, unfinished):
        shutil.rmtree(folder, ignore_errors=True)
    asyncio.run(debian.unpack(["mmdebstrap", "debian-archive-keyring"], "bookworm", tools))
    command = [
        *("unshare", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"),
        *("perl", tools / "usr/bin/mmdebstrap", "--quiet", "--mode=root", "--variant=essential"),
        f"--keyring={tools}/usr/share/keyrings/debian-archive-keyring.gpg",
        f"--include={','.join(packages)}",
        "--dpkgopt=force-unsafe-io",
        *(suite, unfinished, f"deb http://deb.debian.org/debian {suite} main"),
    ]
    subprocess.run(command, check=True)
    return unfinished.rename(root)
