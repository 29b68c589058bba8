"""Prints its tables of docs/benchmarks.md. Needs Linux, and about 20 GB of disk for `memory`."""

import argparse
import asyncio
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.quantizer.checkpoints import generate, real_model
from benchmarks.quantizer.measuring import (
    clear,
    count_equal_tensors,
    print_row,
    run_command,
    run_process,
    run_warm,
)
from benchmarks.quantizer.overlap import measure_overlap
from modelyard.services.quantizer.plan import make_plan

SCHEMES = ("w8a8", "fp8", "w4a16")
ENTRY_POINTS = ("oneshot", "model_free_ptq")
REPEATS = 3


async def measure_speed(root: Path, model: Path, scheme: str, peer: Path) -> None:
    ours, theirs, copy = root / "ours", root / "theirs", root / "copy"
    copies = [
        run_process(["cp", "-rL", "--reflink=never", model, copy], copy) for _ in range(REPEATS)
    ]
    clear(copy)
    warm = statistics.median([await run_warm(model, ours, scheme) for _ in range(REPEATS)])
    commands = [run_command(model, ours, scheme) for _ in range(REPEATS)]
    whole = statistics.median(run.seconds for run in commands)
    config = json.loads((ours / "config.json").read_text())["quantization_config"]
    group = config["config_groups"]["group_0"]["weights"]["group_size"]

    print_row("", "process s", "work s", "peak MB", "equal tensors")
    print_row("cp", statistics.median(run.seconds for run in copies), "", "", "")
    print_row("modelyard", whole, warm, round(max(run.peak_mb for run in commands)), "")
    seconds, works = [], []
    for entry in ENTRY_POINTS:
        script = Path(__file__).with_name("peer.py")
        run = run_process([peer, script, entry, scheme, group, model, theirs], theirs)
        seconds.append(run.seconds)
        works.append(json.loads(run.stdout.splitlines()[-1])["work"])
        equal = count_equal_tensors(ours, theirs)
        print_row(entry, run.seconds, works[-1], round(run.peak_mb), equal)
    print_row("the faster over modelyard", min(seconds) / whole, min(works) / warm, "", "")
    print_row("modelyard over cp", "", warm / statistics.median(r.seconds for r in copies), "", "")
    clear(ours)
    clear(theirs)


def measure_memory(root: Path) -> None:
    print_row("peak MB", *SCHEMES)
    for size in ("0.5B", "5B"):
        model = generate(root, size)
        print_row(size, *(round(run_command(model, root / "out", s).peak_mb) for s in SCHEMES))
        shutil.rmtree(model)
    clear(root / "out")


async def measure_gpu(root: Path) -> None:
    model = generate(root, "1B")
    print_row("", "cpu s", "cuda s", "equal tensors")
    for scheme in SCHEMES:
        await run_warm(model, root / "cuda", scheme, "cuda")  # loads the CUDA kernels
        seconds = [await run_warm(model, root / name, scheme, name) for name in ("cpu", "cuda")]
        print_row(scheme, *seconds, count_equal_tensors(root / "cpu", root / "cuda"))


async def main(options: argparse.Namespace, root: Path) -> None:
    if "speed" in options.parts:
        for name in options.models:
            model = generate(root, name) if name == "1B" else real_model()
            await make_plan(str(model), revision=None, scheme="none")  # fills the page cache
            for scheme in options.schemes:
                print(f"\n{name}, {scheme}")
                await measure_speed(root, model, scheme, options.peer)
    if "memory" in options.parts:
        measure_memory(root)
    if "overlap" in options.parts:
        await measure_overlap(root)
    if "gpu" in options.parts:
        await measure_gpu(root)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.quantizer", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["speed", "memory", "overlap", "gpu"])
    parser.add_argument("--peer", type=Path, help="the python of a venv with llmcompressor")
    parser.add_argument("--models", nargs="+", choices=["1B", "360M"], default=["1B", "360M"])
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--folder", type=Path, help="keeps generated checkpoints between runs")
    given = parser.parse_args()
    if "speed" in given.parts and given.peer is None:
        parser.error("speed needs --peer")
    with tempfile.TemporaryDirectory() as temporary:
        (given.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        asyncio.run(main(given, given.folder or Path(temporary)))
