"""Times the control plane on a real local stack: `python -m benchmarks.pipeline [MODEL]`.

It reports the time between `submission.created` and `submission.deployed` that is no stage's
own work, how soon a resubmission is quantized, and how long the quick commands take.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nats
from nats.aio.msg import Msg

from modelyard import Client, Settings
from modelyard.services import NAMES
from modelyard.stack.supervisor import local_stack

QUICK_COMMANDS = (["status", "run-0"], ["list"], ["logs", "run-0"], ["status", "run-0", "--json"])


async def deploy(url: str, client: Client, model: str, name: str) -> None:
    """Submit as a plain NATS client, and time the events as that client sees them."""
    connection = await nats.connect(url)
    seen: dict[str, float] = {}
    ended = asyncio.Event()

    async def note(message: Msg) -> None:
        seen[message.subject] = time.perf_counter() - start
        if message.subject != "model.quantized":
            ended.set()

    for subject in ("model.quantized", "submission.deployed", "stage.failed"):
        await connection.subscribe(subject, cb=note)
    body = json.dumps({"model_repo": model, "submission_id": name}).encode()
    start = time.perf_counter()
    await connection.publish("submission.created", body)
    await ended.wait()
    await connection.close()
    record = await client.status(name)
    if record.error is not None or record.artifact is None:
        sys.exit(f"{name} failed: {record.status_reason}")
    total, work = seen["submission.deployed"], sum(run.seconds or 0 for run in record.stages)
    print(
        f"{'reused' if record.artifact.reused else 'new':<8} {seen['model.quantized']:>11.2f} "
        f"{total:>10.2f} {work:>10.2f} {total - work:>9.3f} {(total - work) / total:>7.2%}"
    )
    await client.deactivate(name, wait=True)


def seconds_of(arguments: list[str], home: Path) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        environment = os.environ | {"MODELYARD_HOME": str(home)}
        subprocess.run(
            [sys.executable, *arguments], env=environment, check=True, capture_output=True
        )
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def main(model: str, runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(home=Path(folder), nats_url=None, evaluations=())
        async with local_stack(settings, NAMES) as stack, Client(settings=settings) as client:
            print("artifact to quantized to deployed stage work   outside   share   (seconds)")
            for run in range(runs):
                await deploy(stack.nats_url, client, model, f"run-{run}")
            floor = seconds_of(["-c", "import nats, pydantic_settings, typer"], settings.home)
            print(f"\nimporting nats, pydantic-settings and typer: {floor:.2f} s")
            for command in QUICK_COMMANDS:
                seconds = seconds_of(["-m", "modelyard", *command], settings.home)
                print(f"modelyard {' '.join(command)}: {seconds:.2f} s, {seconds / floor:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    asyncio.run(main(**vars(parser.parse_args())))
