"""File systems of the run's own, in its own mount namespace, that fill up and lose power."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_INSIDE = "CHAOS_OWN_MOUNTS"
_BYTES = 384 * 2**20
# No commit by the timer, and no flush of a renamed file: only what was asked for is safe.
_OPTIONS = "loop,commit=600,noauto_da_alloc"


def enter_own_mounts():
    """Start again in a mount namespace, if this user may have one."""
    user = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *user, "--mount", "--propagation", "private"]
    if _INSIDE not in os.environ and _works(*unshare, "true"):
        # With a pid in it, so that no other process can inherit the claim.
        inside = os.environ | {_INSIDE: str(os.getpid())}
        os.execvpe("unshare", [*unshare, *sys.orig_argv], inside)


def best_disk():
    """The kind that can take the most faults, with this user's rights."""
    if os.environ.get(_INSIDE) == str(os.getpid()):
        for kind in (ImageDisk, MemoryDisk):
            with (
                contextlib.suppress(OSError, subprocess.CalledProcessError),
                tempfile.TemporaryDirectory() as folder,
                kind(Path(folder, "disk"), Path(folder)),
            ):
                return kind
    return Folder


class Folder(contextlib.ExitStack):
    can_fill = can_lose_power = False

    def __init__(self, path, images):
        super().__init__()
        self.path = path
        path.mkdir(exist_ok=True)

    def sync(self):
        """Make safe what the harness itself has put there."""


class MemoryDisk(Folder):
    can_fill = True

    def __init__(self, path, images):
        super().__init__(path, images)
        self._mount_first(images)
        self.callback(self.unmount)

    def unmount(self):
        _run("umount", "--lazy", self.path)

    @contextlib.contextmanager
    def full(self):
        ballast = self.path / "ballast"
        try:
            with ballast.open("wb", buffering=0) as file:
                size = _BYTES
                while size >= 4096:
                    try:
                        os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), size)
                    except OSError as error:
                        if error.errno != errno.ENOSPC:
                            raise
                        size //= 2
            yield
        finally:
            ballast.unlink(missing_ok=True)
            self.sync()

    def _mount_first(self, images):
        _run("mount", "-t", "tmpfs", "-o", f"size={_BYTES}", "chaos", self.path)


class ImageDisk(MemoryDisk):
    """ext4 on an image. The image has what reached the disk, and the kernel's cache the rest."""

    can_lose_power = True

    def sync(self):
        _run("sync", "--file-system", self.path)

    def lose_power(self):
        """Go on from the image as it stands. Its writers must be dead. `mount` comes next."""
        device, copy = self.path.stat().st_dev, self._image.with_suffix(".cut")
        counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
        while True:  # a copy that the kernel wrote into meanwhile is of no one moment
            before = counters.read_text().split()
            _run("cp", "--sparse=always", self._image, copy)
            if before == counters.read_text().split() and before[8] == "0":
                break
        self.unmount()
        copy.replace(self._image)

    def mount(self):
        _run("mount", "-o", _OPTIONS, self._image, self.path)

    def _mount_first(self, images):
        memory = Path(tempfile.mkdtemp(prefix="image-", dir=images))
        self._image = memory / "disk.img"
        with contextlib.ExitStack() as unless_mounted:
            unless_mounted.enter_context(MemoryDisk(memory, images))
            _run("mount", "-o", f"remount,size={3 * _BYTES}", memory)
            program = shutil.which("mkfs.ext4") or "/usr/sbin/mkfs.ext4"
            eager = "lazy_itable_init=0,lazy_journal_init=0"
            sizes = "-b", 4096, "-m", 0, "-N", 8192, "-J", "size=4"
            _run(program, "-q", *sizes, "-E", eager, self._image, f"{_BYTES // 1024}k")
            self.mount()
            self.enter_context(unless_mounted.pop_all())


def cut_power(disks):
    """An outer disk comes before one that is mounted in it. Returns how many files have changed."""
    before = _sizes(disks)
    for disk in reversed(disks):
        disk.lose_power()
    for disk in disks:
        disk.mount()
    return len({file for file, _ in before ^ _sizes(disks)})


def _sizes(disks):
    files = (file for disk in disks for file in disk.path.rglob("*") if file.is_file())
    return {(file, file.stat().st_size) for file in files}


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def _works(*command):
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        _run(*command)
        return True
    return False
