"""An upload that is cut twice, at two sizes: `python -m benchmarks.upload`.

The real command sends a generated Llama to a real gateway, through a relay that counts the bytes.
The relay cuts every connection at 30%, and the gateway is killed and started again at 60%. The real
quantizer must then make the same bytes from the upload as `modelyard quantize` does from the
folder. Peaks are read from /proc, so it needs Linux.
"""

import argparse
import asyncio
import contextlib
import filecmp
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.growth import print_growth
from benchmarks.memory import peak_megabytes
from benchmarks.quantizer.checkpoints import llama_shapes, write_weights
from benchmarks.stubbed import Stack, stubbed_stack
from modelyard.state.keys import Keys
from tests.client.wire import Wire
from tests.tiny_models import VOCAB_SIZE, build_model
from tests.waiting import eventually

COMMAND = [sys.executable, "-m", "modelyard"]
HIDDEN, INNER, LAYER_MEGABYTES = 1024, 4096, 33.56


def generate(folder: Path, megabytes: int) -> Path:
    """One file of weights, so that nothing gains from its being in shards."""
    layers = round(megabytes / LAYER_MEGABYTES)
    config = json.loads((build_model(folder) / "config.json").read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(folder, llama_shapes(VOCAB_SIZE, HIDDEN, INNER, layers, HIDDEN, HIDDEN))
    return folder / "model.safetensors"


def hash_and_copy(file: Path) -> float:
    """The CPU seconds of the least that a checked copy does: a hash at each end, and the copy."""
    start = time.process_time()
    copy = shutil.copyfile(file, file.parent.with_name("copy"))
    for each in (file, copy):
        with each.open("rb") as opened:
            hashlib.file_digest(opened, "sha256")
    copy.unlink()
    return time.process_time() - start


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def upload(stack: Stack, weights: Path) -> dict[str, float]:
    size = weights.stat().st_size
    _, key = await (await Keys.open(stack.state.link)).create("alice", "developer")
    await stack.start(["manager", "gateway"])
    gateway, gateway_peak, command_peak = stack.processes[-1][1], 0.0, 0.0
    cpu = -cpu_seconds(gateway)
    async with Wire(f"http://127.0.0.1:{stack.settings.gateway_port}") as wire:
        wire.cut_at, start = 0.3 * size, time.perf_counter()
        own = {"HOME": stack.settings.home / "laptop", "URL": wire.url, "KEY": key}
        command = psutil.Popen(
            [*COMMAND, "submit", weights.parent, "--scheme", "w8a8"],
            env=os.environ | {f"MODELYARD_{name}": str(value) for name, value in own.items()},
            stdout=subprocess.DEVNULL,
        )
        while command.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):  # it has just ended
                command_peak, command_cpu = peak_megabytes(command), cpu_seconds(command)
            if wire.sent > 0.6 * size and not gateway_peak:
                gateway_peak, cpu = peak_megabytes(gateway), cpu + cpu_seconds(gateway)
                gateway.kill()
                await stack.start(["gateway"])
                gateway = stack.processes[-1][1]
                cpu -= cpu_seconds(gateway)
            await asyncio.sleep(0.02)
        seconds = time.perf_counter() - start
    assert (command.returncode, wire.cuts > 1, gateway_peak > 0) == (0, True, True)
    cpu += cpu_seconds(gateway) + command_cpu
    return {
        "command, peak MB": command_peak,
        "gateway, peak MB": max(gateway_peak, peak_megabytes(gateway)),
        "bytes sent, % of the file": 100 * wire.sent / size,
        "seconds, with the gateway's restart": seconds,
        "CPU seconds of both": cpu,
        "CPU seconds of a copy and two hashes": hash_and_copy(weights),
    }


async def quantize(stack: Stack, folder: Path) -> dict[str, float]:
    environment = os.environ | stack.settings.as_environment()
    quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    async def ended() -> bool:
        return (await stack.state.records.get("checkpoint_v1")).stage != "quantize"

    with psutil.Popen([*COMMAND, "service", "quantizer"], **quiet) as quantizer:
        try:
            await eventually(ended, seconds=900)
            peak = peak_megabytes(quantizer)
        finally:
            quantizer.terminate()
    record = await stack.state.records.get("checkpoint_v1")
    assert record.artifact is not None, record.error
    made, direct = Path(record.artifact.uri.removeprefix("file://")), folder.with_name("direct")
    subprocess.run([*COMMAND, "quantize", folder, direct, "--scheme", "w8a8"], check=True, **quiet)
    shards = list(direct.glob("*.safetensors"))
    assert shards
    assert all(filecmp.cmp(shard, made / shard.name, shallow=False) for shard in shards)
    return {"quantizer, peak MB": peak}


async def measure(megabytes: int) -> dict[str, float]:
    async with stubbed_stack() as stack:
        weights = generate(stack.settings.home / "checkpoint", megabytes)
        return await upload(stack, weights) | await quantize(stack, weights.parent)


async def main(megabytes: list[int]) -> None:
    print_growth(megabytes, [await measure(size) for size in megabytes], "megabytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[268, 2148])
    asyncio.run(main(**vars(parser.parse_args())))
