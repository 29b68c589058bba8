"""Measures every scheme's KL, time and memory: `python -m benchmarks.calibration --peer PYTHON`."""

import argparse
import asyncio
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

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


def cost(*command: object) -> list[int]:
    """The CPU seconds and peak MB of a whole process."""
    watched = [sys.executable, "-c", _WATCHER, *map(str, command)]
    return [*map(int, subprocess.run(watched, check=True, stdout=subprocess.PIPE).stdout.split())]


def calibrate(scheme: str, model: Path, out: Path) -> list[int]:
    text = out.with_suffix(".json")
    return cost(sys.executable, "-m", "benchmarks.calibration.ours", scheme, model, out, text)


async def round_plainly(scheme: Any, model: Path, out: Path) -> None:
    plan = await make_plan(str(model), revision=None, scheme=scheme)
    await build_artifact(plan, FolderStore(out.parent), out.name, device="cpu", verify=False)


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6


def compare(model: Path, work: Path, peer: str | None) -> list[Point]:
    rows = held_out(model)
    judge, points = Judge(model, rows), [Point("none", "plain", megabytes(model), 0)]
    print(f"{sum(len(row) for some in rows.values() for row in some):,} held-out tokens\n")
    print_row("Scheme", "Method", "MB", "KL", *rows, "Top-1", "CPU s", "Peak MB")
    print_row(*["---"] * (7 + len(rows)))

    def report(scheme: str, method: str, out: Path, size: float, costs: list[Any]) -> None:
        found = judge.measure(out)
        kls = (f"{kl:.4f}" for kl in (found.kl, *found.by_kind.values()))
        print_row(scheme, method, round(size), *kls, f"{found.agreement:.1%}", *costs)
        if out.name not in PEER_TYPES[1:]:
            points.append(Point(scheme, method.partition(",")[0], size, found.kl))

    for scheme in ("w4a16", "w8a8", "fp8"):
        asyncio.run(round_plainly(scheme, model, out := work / f"plain-{scheme}"))
        report(scheme, "plain", out, megabytes(out), ["", ""])
        if scheme == "fp8":
            continue
        costs = calibrate(scheme, model, out := work / scheme)
        report(scheme, "calibrated", out, size := megabytes(out), costs)
        if peer and scheme == "w4a16":
            config = json.loads((out / "config.json").read_bytes())["quantization_config"]
            group = config["config_groups"]["group_0"]["weights"]["group_size"]
            text = out.with_suffix(".json")
            for dtype in PEER_TYPES:
                costs = cost(peer, HERE / "peer.py", group, model, work / dtype, text, dtype)
                # Run in float32, it saves a wider embedding and scales than it needs to.
                report(scheme, f"llm-compressor, {dtype}", work / dtype, size, costs)
    return points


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
    parser.add_argument("--layers", type=int, default=120, help="Of the first model, restacked.")
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    wanted = ["*.json", "model.safetensors"]
    folders = {
        name: Path(snapshot_download(name, allow_patterns=wanted)) for name in options.models
    }
    points = {}
    for name, model in folders.items():
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as work:
            points[name.rpartition("/")[2]] = compare(model, Path(work), options.peer)
        if options.plot:
            options.plot.write_text(draw(points))
        if name == options.models[0]:
            with tempfile.TemporaryDirectory() as work:
                other = restack(model, Path(work, "model"), options.layers)
                seconds, peak = calibrate("w4a16", other, Path(work, "out"))
            print(f"\nWith {options.layers} layers, w4a16: {seconds} CPU s, peak {peak} MB")


if __name__ == "__main__":
    main()
