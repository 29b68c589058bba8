"""Times whole processes and warm calls, and compares what they wrote."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from modelyard.services.quantizer import sources
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.plan import make_plan
from modelyard.stores.folder import FolderStore

# A child inherits its parent's peak memory, so a small process stands between the two.
_WATCHER = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
seconds = time.perf_counter() - started
if done.returncode:
    sys.exit(done.stderr[-2000:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
print(json.dumps([seconds, peak, done.stdout]))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    stdout: str


def clear(out: Path) -> None:
    """Remove the last run's output, so that writing it back does not slow the next."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()


def run_process(command: list[object], out: Path) -> Run:
    clear(out)
    watched = [sys.executable, "-c", _WATCHER, *map(str, command)]
    return Run(*json.loads(subprocess.run(watched, check=True, stdout=subprocess.PIPE).stdout))


def run_command(model: Path, out: Path, scheme: str) -> Run:
    program = Path(sys.executable).with_name("modelyard")
    options = ["--scheme", scheme, "--device", "cpu", "--no-verify"]
    return run_process([program, "quantize", model, out, *options], out)


async def run_warm(model: Path, out: Path, scheme: str, device: str = "cpu") -> float:
    """Seconds to plan and build in this process, for weights that it has not hashed before."""
    clear(out)
    sources._hashes.clear()
    started = time.perf_counter()
    plan = await make_plan(str(model), revision=None, scheme=scheme)
    await build_artifact(plan, FolderStore(out.parent), out.name, device=device, verify=False)
    return time.perf_counter() - started


def count_equal_tensors(ours: Path, theirs: Path) -> str:
    """As `equal/all`: the tensors that have the same name, dtype, shape and bytes in both."""
    import torch
    from safetensors import safe_open

    def files_by_tensor(folder: Path) -> dict[str, safe_open]:
        opened = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
        return {name: file for file in opened for name in file.keys()}  # noqa: SIM118 (no dict)

    left, right, equal = files_by_tensor(ours), files_by_tensor(theirs), 0
    for name in left.keys() & right.keys():
        a, b = left[name].get_tensor(name), right[name].get_tensor(name)
        equal += a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return f"{equal}/{len(left.keys() | right.keys())}"


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
