"""Requests a second of one shape, from a server and from transformers' `generate`."""

import asyncio
import json
import math
import sys
from pathlib import Path

import aiohttp

from benchmarks.real_size.report import BenchmarkError
from modelyard.inference.completions import CompletionsClient
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.checker.levels import Precision, measure_level
from modelyard.services.checker.workload import Workload
from modelyard.system.threads import off_loop

Rates = dict[int, float]
"""By the number of requests at once."""

AT_ONCE = (1, 8)
_ROUNDS = 2


async def server_rates(url: str, name: str, artifact: Path, params: GenerationParams) -> Rates:
    """With the profiler's own closed loop and prompts."""
    tokenizer = await off_loop(lambda: ChatTokenizer.from_folder(artifact))
    rates = {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        client = CompletionsClient(session, url, name, timeout=300)
        workload = await Workload.warmed_up(client, params, tokenizer)
        for at_once in AT_ONCE:
            just_the_rounds = Precision(0, _ROUNDS, fewest_requests=0, most_requests=0)
            level = await measure_level(workload.send, at_once, just_the_rounds, math.inf)
            if faults := [*(error.message for error in level.errors), *workload.notes.values()]:
                raise BenchmarkError(f"The server did not do the work asked of it. {faults[0]}")
            rates[at_once] = level.figures().throughput
    return rates


async def peer_rates(model: Path, device: str, params: GenerationParams) -> Rates:
    # A batch of requests takes it long, and differs little from the next.
    rounds = {at_once: _ROUNDS if at_once == 1 else 1 for at_once in AT_ONCE}
    arguments = str(model), device, params.model_dump_json(), json.dumps(rounds)
    pipe = asyncio.subprocess.PIPE
    peer = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "benchmarks.real_size.peer", *arguments, stdout=pipe, stderr=pipe
    )
    try:
        output, errors = await peer.communicate()
    finally:
        if peer.returncode is None:
            peer.kill()
            await peer.wait()
    if peer.returncode:
        raise BenchmarkError(f"transformers' generate failed:\n{errors.decode()[-2000:]}")
    return {int(at_once): rate for at_once, rate in json.loads(output.splitlines()[-1]).items()}
