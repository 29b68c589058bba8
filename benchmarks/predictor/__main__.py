"""Measures the predictor on one artifact, and prints each figure beside its peer and target."""

import argparse
import asyncio
import contextlib
import random
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable
from pathlib import Path

import psutil
import torch

from benchmarks.predictor.reference import divergence, generate_seconds, load_reference
from benchmarks.predictor.servers import Prompts, Server, llama_server, predictor

PROMPT, SAMPLES, REPLY = 1024, 8, 64
CHAT_PROMPT, MESSAGE = 48, 24
PARTS = ["request", "chats", "turn", "sharing", "accuracy", "memory"]


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, server: Server, prompts: Prompts) -> None:
        self._arguments, self._server, self._prompts = arguments, server, prompts
        self._repeats = range(arguments.repeats)
        self.missed: list[str] = []

    async def request(self) -> None:
        """The two servers take turns, so that a slow spell of the machine hits both."""
        seconds, llama = [], []
        for _ in self._repeats:
            prompt = self._prompts.fresh(PROMPT)
            seconds.append(await _timed(self._server.complete(prompt, SAMPLES, REPLY)))
            if self._arguments.llama_server:
                llama.append(await self._llama_seconds(prompt))
        ours = statistics.median(seconds)
        if llama:
            self._ratio("one request, against llama-server", ours, statistics.median(llama))
        reference = load_reference(self._arguments.artifact)
        generate_seconds(reference, self._prompts.fresh(32), SAMPLES, 2)
        theirs = generate_seconds(reference, self._prompts.fresh(PROMPT), SAMPLES, REPLY)
        self._ratio("one request, against generate in fp32", ours, theirs, 4)

    async def chats(self) -> None:
        in_turn = sum([await _timed(self._chat(self._server)) for _ in range(8)])
        at_once = [
            await _timed(asyncio.gather(*(self._chat(self._server) for _ in range(8))))
            for _ in self._repeats
        ]
        self._ratio("8 chats at once, against in turn", statistics.median(at_once), in_turn, 2.5)

    async def turn(self) -> None:
        """The next turn adds one of several replies and a new message, and so ends at PROMPT."""
        cold, warm = [], []
        for _ in self._repeats:
            history = self._prompts.fresh(PROMPT - REPLY - MESSAGE)
            await self._server.complete(history, SAMPLES, 1)
            following = history + self._prompts.fresh(REPLY + MESSAGE)
            for seconds, prompt in ((warm, following), (cold, self._prompts.fresh(PROMPT))):
                seconds.append(await self._server.first_token(prompt, n=SAMPLES))
                await self._server.idle()
        medians = statistics.median(warm), statistics.median(cold)
        self._ratio("next turn's first token, against a cold prompt", *medians, 5)

    async def sharing(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            others = [predictor(self._arguments.artifact) for _ in range(2)]
            servers = [self._server, *[await stack.enter_async_context(s) for s in others]]
            await asyncio.gather(*(s.complete(self._prompts.fresh(32), 1, 2) for s in servers))
            in_turn = [await _timed(self._chat(server)) for server in servers]
            at_once = await _timed(asyncio.gather(*map(self._chat, servers)))
        self._ratio("3 predictors at once, against in turn", at_once, sum(in_turn))
        spin = "import time\nend = time.monotonic() + 120\nwhile time.monotonic() < end: pass"
        with subprocess.Popen([sys.executable, "-c", spin]) as hog:
            try:
                crowded = await _timed(self._chat(self._server))
            finally:
                hog.kill()
        self._ratio("a chat beside a busy loop, against alone", crowded, statistics.median(in_turn))

    async def accuracy(self) -> None:
        artifact, prompt = self._arguments.artifact, self._prompts.fresh(PROMPT)
        kl = divergence(artifact, load_reference(artifact), prompt, SAMPLES, REPLY)
        self._report("KL from a plain fp32 pass", f"{kl:.1e}", "at most 0.005", kl <= 0.005)

    async def memory(self) -> None:
        """Every third caller hangs up. The first 250 requests fill the prefix cache."""
        draw, gate = random.Random(0), asyncio.Semaphore(12)

        async def call(server: Server, number: int) -> None:
            prompt = self._prompts.fresh(draw.choice([4, 8, 16, 32, 96]))
            n, tokens = draw.choice([1, 1, 2, 4]), draw.randint(1, 8)
            async with gate:
                if number % 3:
                    await server.complete(prompt, n, tokens, logprobs=number % 2)
                else:
                    await server.first_token(prompt, n=n)

        sizes = []
        async with predictor(self._arguments.artifact) as server:
            for _ in range(4):
                await asyncio.gather(*(call(server, number) for number in range(250)))
                await server.idle()
                await asyncio.sleep(2)  # an idle predictor hands back its free memory
                sizes.append(psutil.Process(server.pid).memory_info().rss / 1e6)
        figure = ", ".join(f"{size:.0f}" for size in sizes) + " MB"
        level = sizes[-1] <= 1.1 * sizes[0]
        self._report("memory after 250, 500, 750, 1,000 requests", figure, "within 10%", level)

    async def _llama_seconds(self, prompt: list[int]) -> float:
        """A new server each time, since earlier prompts would crowd its unified cache."""
        arguments = self._arguments
        threads, flags = torch.get_num_threads(), shlex.split(arguments.llama_flags)
        async with llama_server(arguments.llama_server, arguments.gguf, threads, flags) as server:
            await server.complete(self._prompts.fresh(32), SAMPLES, 2)
            return await _timed(server.complete(prompt, SAMPLES, REPLY))

    async def _chat(self, server: Server) -> None:
        await server.complete(self._prompts.fresh(CHAT_PROMPT), 1, REPLY)

    def _ratio(self, name: str, ours: float, theirs: float, least: float = 0) -> None:
        figure = f"{theirs / ours:.2f}x ({ours:.2f} s, {theirs:.2f} s)"
        self._report(name, figure, f"at least {least}x" if least else "", theirs / ours >= least)

    def _report(self, name: str, figure: str, target: str, met: bool) -> None:
        verdict = f"{target}: {'met' if met else 'MISSED'}" if target else ""
        print(f"{name:48}{figure:32}{verdict}", flush=True)
        if not met:
            self.missed.append(name)


async def _timed(work: Awaitable[object]) -> float:
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


async def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictor", description=__doc__)
    parser.add_argument("artifact", type=Path, help="a folder made by `modelyard quantize`")
    parser.add_argument("--llama-server", type=Path, help="a llama-server built with AVX2")
    parser.add_argument("--gguf", type=Path, help="the same model in Q8_0, for llama-server")
    parser.add_argument("--llama-flags", default="", help="more flags for llama-server")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("give --llama-server and --gguf together")

    async with predictor(arguments.artifact) as server:
        size = psutil.Process(server.pid).memory_info().rss / 1e6
        print(f"{arguments.artifact.name}: ready in {server.start_seconds:.1f} s, {size:.0f} MB")
        prompts = Prompts(arguments.artifact)
        await server.complete(prompts.fresh(32), SAMPLES, 2)
        benchmark = Benchmark(arguments, server, prompts)
        for part in arguments.only:
            await getattr(benchmark, part)()
    return 1 if benchmark.missed else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
