"""The profiler's mean latency beside GuideLLM's, on the real predictor.

python -m benchmarks.profiler_guidellm MODEL_FOLDER --guidellm PATH/bin/guidellm
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.predictor.servers import predictor
from modelyard.prompts.completions import CompletionsClient
from modelyard.prompts.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.checker.levels import measure_level
from modelyard.services.checker.sweep import FINE
from modelyard.services.checker.workload import Workload

# GuideLLM sends no sampling parameters, so these are the server's defaults.
PARAMS = GenerationParams(max_input_tokens=128, max_output_tokens=16, best_of=1, top_k=0)


def guidellm_mean(
    program: Path, url: str, name: str, folder: Path, concurrency: int, seconds: float
) -> tuple[float, int]:
    lengths = f"prompt_tokens={PARAMS.max_input_tokens},output_tokens={PARAMS.max_output_tokens}"
    options = {
        "backend": f"kind=openai_http,target={url},model={name},request_format=/v1/completions",
        "profile": f"kind=concurrent,streams={concurrency},warmup=0.15",
        "constraint": f"kind=max_duration,seconds={seconds}",
        "data": f"kind=synthetic_text,{lengths}",
        "tokenizer": f"kind=huggingface_auto,model={folder}",
        "seed": f"kind=static,value={concurrency}",  # or the prefix cache knows the prompts
        "output": "kind=json,path=report.json",
    }
    command = [program, "run", "--disable-console", *(f"--{k}={v}" for k, v in options.items())]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(command, cwd=scratch, check=True, timeout=seconds + 300)
        (benchmark,) = json.loads(Path(scratch, "report.json").read_text())["benchmarks"]
    latency = benchmark["metrics"]["request_latency"]["successful"]
    return latency["mean"], latency["count"]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--guidellm", type=Path, required=True)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--seconds", type=float, default=12)
    arguments = parser.parse_args()
    folder, seconds = arguments.folder.absolute(), arguments.seconds
    async with predictor(folder) as server:
        async with server.http.get("/v1/models") as response:
            url, name = str(response.url.origin()), (await response.json())["data"][0]["id"]
        client = CompletionsClient(server.http, url, name, timeout=300)
        workload = await Workload.warmed_up(client, PARAMS, ChatTokenizer.from_folder(folder))
        for concurrency in arguments.concurrency:
            ours = (await measure_level(workload.send, concurrency, FINE, seconds)).figures()
            await server.idle()
            theirs, count = guidellm_mean(
                arguments.guidellm.absolute(), url, name, folder, concurrency, seconds
            )
            await server.idle()
            print(
                f"Concurrency {concurrency}: modelyard {ours.latency_mean:.3f} s over "
                f"{ours.requests} requests, GuideLLM {theirs:.3f} s over {count}, "
                f"ratio {ours.latency_mean / theirs:.3f}."
            )


if __name__ == "__main__":
    asyncio.run(main())
