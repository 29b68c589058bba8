"""Builds deploy/Dockerfile with buildah, into the node's registry. Layers stay in the cache.

The node has no network, so this machine's pip fetches the wheels beforehand.
"""

import contextlib
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib.metadata import version
from pathlib import Path

import yaml

from tests.real_cluster import manual, node, programs
from tests.real_cluster.namespaces import on_node
from tests.real_cluster.programs import CACHE
from tests.releases import history
from tests.releases.history import ROOT

REPOSITORY = "registry.example.com/modelyard"
OLD, NEW = "0.1.0", version("modelyard")
_WHEELS = CACHE / "wheels"
_PIP_CONF = "[global]\nno-index = true\nfind-links = /wheelhouse\n"


def old_source():
    commit = history.PINNED[OLD]["commit"]
    folder = CACHE / f"release-{OLD}"
    if _is_stale(folder.name, commit):
        history.unpack(commit, folder)
        _note(folder.name, commit)
    return folder


def fetch_wheels():
    for name, source in (("wheels", ROOT), (f"wheels-{OLD}", old_source())):
        project = tomllib.loads((source / "pyproject.toml").read_text())
        wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
        pins = source / "constraints.txt"
        inputs = wanted, pins.read_text(), sys.version_info[:2]
        if _is_stale(name, inputs):
            print(f"Fetching wheels into {_WHEELS}.", flush=True)
            pip = [sys.executable, "-m", "pip", "wheel", "-qq", "--wheel-dir", _WHEELS]
            subprocess.run([*pip, "--constraint", pins, *wanted], check=True)
            _note(name, inputs)


def build_bases(nats_image):
    """In place of the images of Python, NATS and Kubernetes' pause container."""
    tools, python = programs.node_system(), programs.python_system()
    if _is_stale("bases", inputs := (tools, python, nats_image)):
        with _context() as context:
            shutil.copytree(python, context / "root", symlinks=True, ignore=_devices)
            (context / "root/etc/pip.conf").write_text(_PIP_CONF)
            shutil.copy(tools / "usr/bin/catatonit", context)
            shutil.copy(tools / "usr/sbin/nats-server", context)
            for image, recipe in {
                _base(): "FROM scratch\nCOPY root /\nENV PATH=/usr/sbin:/usr/bin",
                nats_image: f"FROM {_base()}\nCOPY nats-server /usr/bin/",
                node.PAUSE: 'FROM scratch\nCOPY catatonit /\nENTRYPOINT ["/catatonit", "-P"]',
            }.items():
                (context / "Dockerfile").write_text(recipe)
                _build(image, context, "-t", image, ".")
        _note("bases", inputs)
    _pull(node.PAUSE)
    _pull(nats_image)


def build(source, tag):
    """Both images of the checkout or release in `source`, by its manual's `docker build` lines."""
    (block,) = manual.blocks("cluster.md", "Build the images", source=source)
    said = subprocess.check_output(["sh", "-c", f'docker() {{ echo "$@"; }}\n{block}'], text=True)
    builds = [line.split()[1:] for line in said.splitlines() if line.startswith("build ")]
    images = {arguments[arguments.index("-t") + 1]: arguments for arguments in builds}
    assert list(images) == [f"{REPOSITORY}:{tag}", f"{REPOSITORY}:{tag}-torch"]
    with _context() as context:
        _copy_what_is_built(source, context)
        files = sorted(filter(Path.is_file, context.rglob("*")))
        inputs = _base(), [(file.relative_to(context), file.read_bytes()) for file in files]
        if _is_stale(f"images-{tag}", inputs):
            here = [f"--build-arg=PYTHON_IMAGE={_base()}", f"--volume={_WHEELS}:/wheelhouse:ro"]
            for image, arguments in images.items():
                _build(image, context, "--layers", *here, *arguments)
            _note(f"images-{tag}", inputs)
    for image in images:
        _pull(image)


def _copy_what_is_built(source, context):
    """The node does not see the checkout."""
    rules = (source / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    let_in = [rule[1:] for rule in rules if rule.startswith("!")]
    names = [*let_in, "deploy/Dockerfile", "deploy/Dockerfile.dockerignore"]
    subprocess.run(["cp", "--archive", "--parents", *names, context], cwd=source, check=True)
    for made in (*context.rglob("__pycache__"), *context.rglob("*.egg-info")):
        shutil.rmtree(made)


def _base():
    return f"localhost/python:{programs.python_system().name}"


def _devices(folder, _):
    return [path.name for path in Path(folder).iterdir()] if Path(folder).name == "dev" else []


@contextlib.contextmanager
def _context():
    with tempfile.TemporaryDirectory(dir=node.FOLDER) as folder:
        yield Path(folder)


def _build(image, context, *arguments):
    print(f"Building {image}", end=" ", flush=True)
    start = time.monotonic()
    _run("buildah", "rm", "--all")  # what an interrupted build left
    apart = ["--isolation=chroot", "--network=host", "--pull=never"]
    for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        apart.append(f"--ulimit={name}={resource.getrlimit(limit)[1]}")  # else it asks for more
    _run("env", "-C", context, "buildah", "build", *apart, *arguments)
    if not image.startswith("localhost/"):
        fast = ["--compression-format=zstd", "--compression-level=1", "--force-compression=false"]
        place = f"docker://{node.REGISTRY}/{image.partition('/')[2]}"
        _run("buildah", "push", "--tls-verify=false", *fast, image, place)
    print(f"took {time.monotonic() - start:.0f} s.", flush=True)


def _pull(image):
    """Ahead of the kubelet, which would keep an earlier build of the same tag."""
    _run("ctr", "--namespace=k8s.io", "images", "pull", f"--hosts-dir={node.MIRRORS}", image)


def _run(*command):
    log = node.LOGS / "images.log"
    with log.open("w") as output:
        done = subprocess.run(on_node(*command), stdout=output, stderr=output, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-4000:]}")


def _is_stale(name, inputs):
    stamp = CACHE / "made" / name
    if stamp.exists() and stamp.read_text() == programs.digest(inputs):
        return False
    stamp.unlink(missing_ok=True)
    return True


def _note(name, inputs):
    (CACHE / "made").mkdir(exist_ok=True)
    (CACHE / "made" / name).write_text(programs.digest(inputs))


if __name__ == "__main__":
    values = yaml.safe_load((ROOT / "deploy/helm/modelyard/values.yaml").read_text())
    build_bases(f"docker.io/library/{values['nats']['trial']['image']}")
    build(ROOT, NEW)
    build(old_source(), OLD)
