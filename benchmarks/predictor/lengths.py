"""What length costs: scoring a long prompt, and a long context that short chats do not use.

python -m benchmarks.predictor.lengths ARTIFACT
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.predictor.reference import load_reference
from benchmarks.predictor.servers import Prompts, Server, predictor
from benchmarks.predictor.weights import peak_bytes

FLAGS = ("--device", "cpu", "--prefix-cache-mb", "0")
PROMPTS, COMPARED = (256, 1024, 4096), 1024
CHATS, CHAT_PROMPT, CHAT_REPLY = 8, 48, 100
TOLERANCE = 1e-3


async def cost(server: Server, work: Awaitable[Any]) -> tuple[Any, str]:
    """The result, with the CPU time and the most memory above what the idle server holds."""
    await asyncio.sleep(2)  # an idle predictor hands back what it has freed
    process = psutil.Process(server.pid)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
    idle, spent = process.memory_info().rss, sum(process.cpu_times()[:2])
    result = await work
    seconds = sum(process.cpu_times()[:2]) - spent
    return result, f"{(peak_bytes(server) - idle) / 1e6:4.0f} MB, {seconds:5.1f} s of CPU"


async def chat(server: Server, prompt: list[int]) -> None:
    """Ask for all the rest of the context, and hang up where a reply would usually end."""
    async with server.post(prompt, max_tokens=None, stream=True) as response:
        for _ in range(CHAT_REPLY):
            await response.content.readuntil(b"\n\n")
        response.close()


async def measure_contexts(artifact: Path) -> None:
    for context in (512, 8192):
        prompts = Prompts(artifact)
        async with predictor(artifact, *FLAGS, "--max-model-len", str(context)) as server:
            process = psutil.Process(server.pid)
            start = f"{sum(process.cpu_times()[:2]):.1f} s of CPU to start"
            idle = f"{process.memory_info().rss / 1e6:.0f} MB idle"

            async def chats(server: Server = server, prompts: Prompts = prompts) -> None:
                await asyncio.gather(
                    *(chat(server, prompts.fresh(CHAT_PROMPT)) for _ in range(CHATS))
                )

            _, taken = await cost(server, chats())
        print(f"Context {context:4}: {start}, {idle}; {CHATS} chats at once: {taken}", flush=True)


async def measure_scoring(artifact: Path) -> bool:
    prompts, scores = Prompts(artifact), {}
    vocabulary = json.loads((artifact / "config.json").read_text())["vocab_size"]
    async with predictor(artifact, *FLAGS) as server:
        await server.complete(prompts.fresh(8), 1, 1)
        for length in PROMPTS:
            prompt = prompts.fresh(length)
            _, plain = await cost(server, server.complete(prompt, 1, 1))
            reply, scored = await cost(server, server.complete(prompt, 1, 0, echo=True, logprobs=0))
            scores[length] = prompt, reply["choices"][0]["logprobs"]["token_logprobs"][1:]
            whole = f"all its logits are {length * vocabulary * 4 / 1e6:.0f} MB"
            print(f"{length:4} tokens: read {plain}; scored {scored}; {whole}", flush=True)

    prompt, found = scores[COMPARED]
    with torch.inference_mode():
        logits = load_reference(artifact)(torch.tensor([prompt])).logits[0, :-1]
    gaps = torch.tensor(found) - logits.log_softmax(dim=1)[range(len(found)), prompt[1:]]
    each, total = float(gaps.abs().max()), float(gaps.sum().abs())
    print(f"Against transformers: {each:.1e} at most for a token, {total:.1e} over {len(found)}.")
    return each < TOLERANCE


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    artifact = parser.parse_args().artifact
    await measure_contexts(artifact)
    return 0 if await measure_scoring(artifact) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
