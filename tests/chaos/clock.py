"""A wall clock that the harness can step, for the product's processes alone.

As with a real step, the boot time moves too, and so does the start time of every process.
"""

import ctypes
import gc
import mmap
import os
import struct
import time
from datetime import UTC, datetime

import psutil

MACHINE = "CHAOS_MACHINE"
_OFFSET = struct.Struct("d")
_shared = memoryview(bytes(_OFFSET.size))


class Clocks:
    """How far the clock of each of two machines is from the true one."""

    def __init__(self, folder):
        self._file = folder / "clocks"
        self._file.write_bytes(bytes(2 * _OFFSET.size))
        self.offsets = [0, 0]

    def set(self, machine, seconds):
        self.offsets[machine] = seconds
        with self._file.open("r+b") as file:
            os.pwrite(file.fileno(), _OFFSET.pack(seconds), machine * _OFFSET.size)


def follow(folder):
    global _shared  # noqa: PLW0603
    with (folder / "clocks").open("rb") as file:
        both = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    _shared = both[int(os.environ.get(MACHINE, "0")) * _OFFSET.size :]


def install():
    true_time, true_ns, true_boot = time.time, time.time_ns, psutil.boot_time()

    def offset():
        return _OFFSET.unpack_from(_shared)[0]

    time.time = lambda: true_time() + offset()
    time.time_ns = lambda: true_ns() + int(offset() * 1e9)
    psutil._psplatform.boot_time = lambda: true_boot + offset()
    # The class is changed in place, since pydantic knows a datetime by its very type.
    (methods,) = gc.get_referents(datetime.__dict__)
    methods["now"] = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
    methods["utcnow"] = classmethod(lambda cls: cls.now(UTC).replace(tzinfo=None))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime))
