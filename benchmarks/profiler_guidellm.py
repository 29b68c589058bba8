"""The profiler's mean latency beside GuideLLM's, on the real predictor. Needs Linux.

python -m benchmarks.profiler_guidellm MODEL_FOLDER --guidellm PATH/bin/guidellm
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.predictor.servers import predictor
from modelyard.inference.completions import CompletionsClient
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.checker.levels import measure_level
from modelyard.services.checker.sweep import FINE
from modelyard.services.checker.workload import Workload

# GuideLLM sends no sampling parameters, so these are the server's defaults.
PARAMS = GenerationParams(max_input_tokens=128, max_output_tokens=16, best_of=1, top_k=0)


def guidellm_mean(
    program: Path, url: str, name: str, folder: Path, concurrency: int, seconds: float
) -> float:
    lengths = f"prompt_tokens={PARAMS.max_input_tokens},output_tokens={PARAMS.max_output_tokens}"
    options = {
        "backend": f"kind=openai_http,target={url},model={name},request_format=/v1/completions",
        "profile": f"kind=concurrent,streams={concurrency},warmup=0.15",
        "constraint": f"kind=max_duration,seconds={seconds}",
        "data": f"kind=synthetic_text,{lengths}",
        "tokenizer": f"kind=huggingface_auto,model={folder}",
        "seed": f"kind=static,value={random.getrandbits(30)}",  # against the prefix cache
        "output": "kind=json,path=report.json",
    }
    command = [program, "run", "--disable-console", *(f"--{k}={v}" for k, v in options.items())]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(command, cwd=scratch, check=True, timeout=seconds + 300)
        (benchmark,) = json.loads(Path(scratch, "report.json").read_text())["benchmarks"]
    return float(benchmark["metrics"]["request_latency"]["successful"]["mean"])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--guidellm", type=Path, required=True)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--seconds", type=float, default=9)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder, seconds = arguments.folder.absolute(), arguments.seconds
    # The clients get a core of their own, or the heavier one would slow the server it measures.
    client_core, *server_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, server_cores)
    async with predictor(folder) as server:
        os.sched_setaffinity(0, [client_core])
        async with server.http.get("/v1/models") as response:
            url, name = str(response.url.origin()), (await response.json())["data"][0]["id"]
        client = CompletionsClient(server.http, url, name, timeout=300)
        workload = await Workload.warmed_up(client, PARAMS, ChatTokenizer.from_folder(folder))
        peer = partial(guidellm_mean, arguments.guidellm.absolute(), url, name, folder)
        for concurrency in arguments.concurrency:
            ours, theirs = [], []
            # In turns, ours first and last, because a shared machine's speed drifts.
            for turn in range(2 * arguments.rounds + 1):
                if turn % 2:
                    theirs.append(peer(concurrency, seconds))
                else:
                    level = await measure_level(workload.send, concurrency, FINE, seconds)
                    ours.append(level.figures().latency_mean)
                await server.idle()
            print(
                f"Concurrency {concurrency}: modelyard {_runs(ours)}, GuideLLM {_runs(theirs)}, "
                f"ratio {fmean(ours) / fmean(theirs):.3f}."
            )


def _runs(means: list[float]) -> str:
    return f"{fmean(means):.3f} s ({min(means):.3f} to {max(means):.3f})"


if __name__ == "__main__":
    asyncio.run(main())
