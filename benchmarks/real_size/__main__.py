"""Takes a generated checkpoint in Mistral Nemo's shapes through every stage, with no network.

python -m benchmarks.real_size [--layers N --width N]
"""

import argparse
import asyncio
import os
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import get_args

from benchmarks.predictor.servers import predictor
from benchmarks.real_size.checkpoint import WIDTH_STEP, Size, generate
from benchmarks.real_size.memory import MemoryWatch
from benchmarks.real_size.rates import AT_ONCE, Rates, peer_rates, server_rates
from benchmarks.real_size.report import BenchmarkError, Table, describe_rates, judge_targets
from benchmarks.real_size.stages import NAME, run_stages
from modelyard import ModelyardError, Settings
from modelyard.schemas.artifact import Scheme
from modelyard.schemas.prompting import GenerationParams
from modelyard.serving.engines import describe_engine
from modelyard.stack.nats_binary import find_nats_server
from modelyard.system.tasks import guarded
from modelyard.system.threads import off_loop

_SMALL_REQUEST = {"max_input_tokens": 256, "best_of": 2, "max_output_tokens": 8}


async def benchmark(size: Size, scheme: Scheme | None, scratch: Path, table: Table) -> None:
    began, device = time.time(), "cuda" if table.watch.has_gpu else "cpu"
    model, judge, artifact = (scratch / name for name in ("model", "judge", "artifact"))
    settings = _settings(size, scratch / "home", judge, device)
    await find_nats_server(settings.nats_server, settings.cache)  # before any weight is written
    _check_room(size, scheme, scratch)
    print(f"{size.layers} layers of width {size.width}: {size.parameters:,} parameters.")
    print(describe_engine(settings), end="\n\n")

    table.head()
    started = time.time()
    await off_loop(partial(generate, model, judge, size))
    written = f"{2 * size.parameters / 1e9:.2f} GB"
    await table.row("write checkpoint", started, "cpu", written, pid=os.getpid())

    fields = {"scheme": scheme, "generation_params": {} if size.is_full else _SMALL_REQUEST}
    record, live = await run_stages(settings, model, fields, artifact, table)
    params = record.generation_params

    started = time.time()
    stored, pid, ready = await _stored_rates(artifact, device, params)
    note = f"{describe_rates(stored)}; ready in {ready:.0f} s"
    peak = await table.row("--weights stored", started, device, note, pid=pid)

    started = time.time()
    peer = await peer_rates(model, device, params)
    await table.row("transformers", started, device, describe_rates(peer))

    sizes = f"{params.best_of} x {params.max_output_tokens}"
    print(f"\nA request has {params.max_input_tokens:,} tokens in and {sizes} out.")
    for name, rates in (("The live service", live), ("--weights stored", stored)):
        ratios = (f"{rates[count] / peer[count]:.2f}x at {count}" for count in AT_ONCE)
        print(f"{name} beside transformers' generate: {', '.join(ratios)}.")
    seconds = time.time() - began
    print(f"The run took {seconds:.0f} s.")
    print(judge_targets(peak.gpu if size.is_full else None, stored[AT_ONCE[-1]], seconds))


def _settings(size: Size, home: Path, judge: Path, device: str) -> Settings:
    """The rest, such as `engine` and `nats_server`, come from the environment as usual."""
    replies = 24 if size.is_full else 8
    return Settings.load(
        home=home,
        nats_url=None,
        s3_bucket=None,
        serving="process",
        gateway_host="127.0.0.1",
        gateway_port=None,
        light_defaults=False,
        evaluations=("profile", "score"),
        profile_seconds=30 if size.is_full else 2,
        profile_max_concurrency=AT_ONCE[-1],
        score_min_replies=replies,
        score_max_replies=replies,
        judge="entailment",
        judge_model=str(judge),
        quantize_device=device,
        scorer_device=device,
        default_reward_repo=None,
    )


def _check_room(size: Size, scheme: Scheme | None, scratch: Path) -> None:
    # Two bytes a weight in the checkpoint, and in the artifact up to 1.2 unless it is a copy.
    needed = size.parameters * (4 if scheme == "none" else 3.2) + 10**9
    if (free := shutil.disk_usage(scratch).free) < needed:
        raise BenchmarkError(
            f"The run needs {needed / 1e9:.0f} GB, and {scratch.parent} has {free / 1e9:.0f} GB "
            "free. Set TMPDIR to a larger disk, or give fewer --layers."
        )


async def _stored_rates(
    artifact: Path, device: str, params: GenerationParams
) -> tuple[Rates, int, float]:
    """Also the predictor's process id, and the seconds that it took to start."""
    tokens = params.max_input_tokens + params.max_output_tokens
    flags = "--weights=stored", f"--device={device}", f"--max-model-len={tokens}"
    async with predictor(artifact, *flags, f"--served-model-name={NAME}") as server:
        async with server.http.get("/health") as response:
            url = str(response.url.origin())
        return await server_rates(url, NAME, artifact, params), server.pid, server.start_seconds


async def _run(size: Size, scheme: Scheme | None, timeout: float) -> None:
    watch = MemoryWatch()
    with tempfile.TemporaryDirectory(prefix="modelyard-real-size-") as scratch:
        work = benchmark(size, scheme, Path(scratch), Table(watch))
        task = asyncio.ensure_future(guarded(work, watch.run()))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await asyncio.wait_for(task, timeout)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_size", description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=Size.layers, help="default: %(default)s")
    add("--width", type=int, default=Size.width, help="the hidden size (default: %(default)s)")
    add("--scheme", choices=get_args(Scheme), help="default: the stack's choice for this machine")
    add("--timeout", type=float, default=1800, help="seconds to give up after (%(default)s)")
    arguments = parser.parse_args()
    if arguments.layers < 1 or arguments.width < 1 or arguments.width % WIDTH_STEP:
        parser.error(f"give 1 or more --layers, and a --width that is a multiple of {WIDTH_STEP}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # the predictor's own, so the peer has it too
    size = Size(arguments.layers, arguments.width)
    try:
        asyncio.run(_run(size, arguments.scheme, arguments.timeout))
    except (BenchmarkError, ModelyardError) as error:
        sys.exit(str(error))
    except TimeoutError:
        sys.exit(f"The run had not ended after {arguments.timeout:g} s. Raise --timeout.")
    except (asyncio.CancelledError, KeyboardInterrupt):
        sys.exit("The run was stopped.")


if __name__ == "__main__":
    main()
