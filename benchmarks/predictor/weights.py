"""Measures `--weights stored` beside `fast`, and `fast` beside a release, on a generated 1B model.

It needs Linux, 6 GB of disk and 10 GB of memory.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.predictor.servers import Prompts, Server, predictor
from benchmarks.quantizer.checkpoints import generate
from tests.tiny_models import VOCAB_SIZE, build_model

SCHEMES = ["w8a8", "fp8", "w4a16"]
PROMPT, SAMPLES, REPLY = 1024, 8, 32
SHORT_PROMPT, SHORT_REPLY = (
    128,
    8,
)  # many short turns even out a busy machine better than a few long
MOST_MEMORY = 1.25
NOISE = 1.05  # the allowance for timing noise
RELEASE = "4fe0f1d"
CPU = ("--device", "cpu")


@dataclass(frozen=True)
class Reply:
    seconds: float
    cpu_seconds: float
    tokens: list[list[int]]


async def ask(server: Server, prompt: list[int], length: int = REPLY) -> Reply:
    process = psutil.Process(server.pid)
    started, spent = time.perf_counter(), sum(process.cpu_times()[:2])
    reply = await server.complete(prompt, SAMPLES, length, temperature=0, return_token_ids=True)
    tokens = [choice["token_ids"] for choice in reply["choices"]]
    return Reply(time.perf_counter() - started, sum(process.cpu_times()[:2]) - spent, tokens)


def peak_bytes(server: Server) -> int:
    """The most that the process has had in memory since it started, loading included."""
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


async def cpu_ratio(ours: Server, theirs: Server, prompts: Prompts, repeats: int) -> float:
    """The two take turns, so that a slow spell of the machine hits both."""
    ratios = []
    for number in range(repeats):
        prompt, order = prompts.fresh(SHORT_PROMPT), (1, -1)[number % 2]
        replies = [await ask(server, prompt, SHORT_REPLY) for server in [ours, theirs][::order]]
        ratios.append((replies[0].cpu_seconds / replies[1].cpu_seconds) ** order)
    return statistics.median(ratios)


async def measure(artifact: Path, floor: int, release: Path, repeats: int) -> bool:
    """Print one artifact's figures, and return whether they meet the targets."""
    size = sum(file.stat().st_size for file in artifact.glob("*.safetensors"))
    prompts = Prompts(artifact)
    prompt = prompts.fresh(PROMPT)
    print(f"{artifact.name}, {size / 1e6:.0f} MB")

    async def report(way: str, server: Server) -> tuple[Reply, float]:
        reply, above = await ask(server, prompt), peak_bytes(server) - floor
        memory = f"{above / 1e6:5.0f} MB above the tiny model, {above / size:.2f}x"
        time_taken = f"{reply.seconds:5.1f} s a request, {reply.cpu_seconds:5.1f} s of CPU"
        print(f"  {way:8}{memory}; {time_taken}", flush=True)
        return reply, above / size

    async with predictor(artifact, *CPU, "--weights", "stored") as server:
        stored, memory = await report("stored", server)
    async with predictor(artifact, *CPU, "--weights", "fast") as server:
        fast, _ = await report("fast", server)
        async with predictor(artifact, *CPU, source=release) as old:
            ratio = await cpu_ratio(server, old, prompts, repeats)
    targets = {
        f"stored takes at most {MOST_MEMORY}x": memory <= MOST_MEMORY,
        "stored says what fast says": stored.tokens == fast.tokens,
        f"fast takes {ratio:.2f}x the release's CPU time, at most {NOISE}x": ratio <= NOISE,
    }
    for target, met in targets.items():
        print(f"  {target}: {'met' if met else 'MISSED'}", flush=True)
    return all(targets.values())


def artifact_of(work: Path, scheme: str, activation: str) -> Path:
    artifact = work / f"1B-{scheme}"
    if not artifact.exists():
        quantize = [sys.executable, "-m", "modelyard", "quantize", generate(work, "1B"), artifact]
        subprocess.run([*quantize, "--scheme", scheme, *CPU, "--no-verify"], check=True)
    config = artifact / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": activation}))
    return artifact


def release_source(work: Path) -> Path:
    archive = work / f"{RELEASE}.tar"
    command = ["git", "archive", "--output", archive, RELEASE, "src", "services", "schemas"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    with tarfile.open(archive) as files:
        files.extractall(work / RELEASE, filter="data")
    return work / RELEASE / "src"


async def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.predictor.weights", description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the models, which are kept")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--repeats", type=int, default=5, help="requests to fast and the release")
    parser.add_argument(
        "--transformers",
        action="store_true",
        help="give the model an activation that the native pass lacks",
    )
    arguments = parser.parse_args()
    work, activation = arguments.work.resolve(), "gelu" if arguments.transformers else "silu"

    tiny = build_model(work / "tiny", hidden_act=activation, max_position_embeddings=8192)
    async with predictor(tiny, *CPU, "--weights", "stored") as server:
        await ask(server, [token % VOCAB_SIZE for token in range(PROMPT)])
        floor = peak_bytes(server)
    print(f"A tiny model peaks at {floor / 1e6:.0f} MB.")
    release = release_source(work)
    met = [
        await measure(artifact_of(work, scheme, activation), floor, release, arguments.repeats)
        for scheme in arguments.schemes
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
