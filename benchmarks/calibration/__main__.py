"""Measures every scheme's KL, time and memory: `python -m benchmarks.calibration --peer PYTHON`."""

import argparse
import asyncio
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from benchmarks.calibration.fidelity import Judge, held_out
from benchmarks.calibration.plot import Point, draw
from benchmarks.quantizer.measuring import print_row
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.calibration.products import quick_type
from modelyard.services.quantizer.plan import make_plan
from modelyard.stores.folder import FolderStore

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
HERE = Path(__file__).parent
PEER_TYPES = ["float32"] + ["bfloat16"] * (quick_type(torch.device("cpu")) == torch.bfloat16)

# A child inherits its parent's peak memory, so a small process stands between the two.
_WATCHER = """
import resource, subprocess, sys
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
if done.returncode:
    sys.exit(done.stderr[-2000:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(round(used.ru_utime + used.ru_stime), round(used.ru_maxrss * 1024 / 1e6))
"""


class Made(NamedTuple):
    scheme: str
    method: str
    folder: Path
    size: float
    costs: list[int]


def cost(*command: object) -> list[int]:
    """The CPU seconds and peak MB of a whole process."""
    watched = [sys.executable, "-c", _WATCHER, *map(str, command)]
    return [*map(int, subprocess.run(watched, check=True, stdout=subprocess.PIPE).stdout.split())]


def calibrate(scheme: str, model: Path, out: Path, seed: int = 0) -> list[int]:
    ours = [sys.executable, "-m", "benchmarks.calibration.ours"]
    return cost(*ours, scheme, model, out, out.with_suffix(".json"), seed)


async def round_plainly(scheme: Any, model: Path, out: Path) -> None:
    plan = await make_plan(str(model), revision=None, scheme=scheme)
    await build_artifact(plan, FolderStore(out.parent), out.name, device="cpu", verify=False)


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6


def artifacts(model: Path, work: Path, peer: str | None, seeds: int) -> Iterator[Made]:
    """The timed `w4a16` runs take turns, so that a slow spell of the machine falls on both."""
    for scheme in ("w4a16", "w8a8", "fp8"):
        asyncio.run(round_plainly(scheme, model, out := work / f"plain-{scheme}"))
        yield Made(scheme, "plain", out, megabytes(out), [])
        for seed in range({"w4a16": seeds, "w8a8": 1, "fp8": 0}[scheme]):
            costs = calibrate(scheme, model, ours := work / f"{scheme}-{seed}", seed)
            yield Made(scheme, "calibrated", ours, megabytes(ours), costs)
            if not peer or scheme != "w4a16":
                continue
            config = json.loads((ours / "config.json").read_bytes())["quantization_config"]
            group = config["config_groups"]["group_0"]["weights"]["group_size"]
            for dtype in PEER_TYPES[-1:] if seed else PEER_TYPES:  # the last is the quickest
                out, text = work / f"{dtype}-{seed}", ours.with_suffix(".json")
                costs = cost(peer, HERE / "peer.py", group, model, out, text, dtype)
                # Run in float32, it saves a wider embedding and scales than it needs to.
                yield Made(scheme, f"llm-compressor, {dtype}", out, megabytes(ours), costs)


def compare(model: Path, work: Path, peer: str | None, seeds: int) -> list[Point]:
    rows = held_out(model)
    judge, runs = Judge(model, rows), defaultdict(list)
    print(f"{sum(len(row) for some in rows.values() for row in some):,} held-out tokens\n")
    header = ["Scheme", "Method", "MB", "KL", *rows, "Top-1", "CPU s", "Peak MB"]
    formats = [".0f", *[".4f"] * (1 + len(rows)), ".1%", ".0f", ".0f"]
    for made in artifacts(model, work, peer, seeds):
        found = judge.measure(made.folder)
        figures = [made.size, found.kl, *found.by_kind.values(), found.agreement, *made.costs]
        print(made.scheme, made.method, *map(format, figures, formats))
        runs[made.scheme, made.method].append(figures)

    print()
    print_row(*header)
    print_row(*["---"] * len(header))
    points = {("none", "plain"): (megabytes(model), 0.0)}
    for (scheme, method), each in runs.items():
        means = [*map(statistics.mean, zip(*each, strict=True))]
        print_row(scheme, method, *map(format, means, formats), *[""] * (len(formats) - len(means)))
        points[scheme, method.partition(",")[0]] = means[0], means[1]
    return [Point(*names, *place) for names, place in points.items()]


def restack(model: Path, out: Path, layers: int) -> Path:
    """Save the model with so many layers: its own, repeated as often as it takes."""
    shutil.copytree(model, out, ignore=shutil.ignore_patterns("*.safetensors"))
    config, tensors = json.loads((model / "config.json").read_bytes()), {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if found := re.fullmatch(r"(.*\.layers\.)(\d+)(\..*)", name):
            for at in range(int(found[2]), layers, config["num_hidden_layers"]):
                tensors[f"{found[1]}{at}{found[3]}"] = tensor.clone()
        else:
            tensors[name] = tensor
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--peer", help="The python of a venv that has llmcompressor.")
    parser.add_argument("--plot", type=Path, help="Where to write size against KL, as SVG.")
    parser.add_argument("--seeds", type=int, default=3, help="For the first model's w4a16.")
    parser.add_argument("--layers", type=int, default=120, help="Of the first model, restacked.")
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(os.cpu_count() or 1)  # for judging, while nothing is timed
    wanted = ["*.json", "model.safetensors"]
    folders = {
        name: Path(snapshot_download(name, allow_patterns=wanted)) for name in options.models
    }
    points = {}
    for name, model in folders.items():
        print(f"\n{name}")
        seeds = options.seeds if name == options.models[0] else 1
        with tempfile.TemporaryDirectory() as work:
            points[name.rpartition("/")[2]] = compare(model, Path(work), options.peer, seeds)
        if options.plot:
            options.plot.write_text(draw(points))
        if name == options.models[0]:
            with tempfile.TemporaryDirectory() as work:
                other = restack(model, Path(work, "model"), options.layers)
                seconds, peak = calibrate("w4a16", other, Path(work, "out"))
            print(f"\nWith {options.layers} layers, w4a16: {seconds} CPU s, peak {peak} MB")


if __name__ == "__main__":
    main()
