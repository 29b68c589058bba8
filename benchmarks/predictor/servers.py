"""Starts the servers under test on loopback, and sends them fresh prompts."""

import asyncio
import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import aiohttp
from tokenizers import Tokenizer

START_SECONDS, REQUEST_SECONDS = 900, 1800


class Prompts:
    """Stretches of Python's manual, each with a random first token so that none is cached."""

    def __init__(self, artifact: Path) -> None:
        tokenizer = Tokenizer.from_file(str(artifact / "tokenizer.json"))
        self._text = tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids
        self._random = random.Random(0)
        self._firsts = sorted(set(self._text))
        self._random.shuffle(self._firsts)

    def fresh(self, length: int) -> list[int]:
        self._firsts.append(self._firsts.pop(0))
        start = self._random.randrange(len(self._text) - length)
        return [self._firsts[-1], *self._text[start : start + length - 1]]


@dataclass
class Server:
    http: aiohttp.ClientSession
    pid: int
    start_seconds: float

    def post(self, prompt: list[int], **fields: Any) -> AbstractAsyncContextManager[Any]:
        sampling = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json=sampling | {"prompt": prompt} | fields)

    async def complete(self, prompt: list[int], n: int, max_tokens: int, **fields: Any) -> Any:
        async with self.post(prompt, n=n, max_tokens=max_tokens, **fields) as response:
            reply = await response.json()
        if [choice["finish_reason"] for choice in reply["choices"]] != ["length"] * n:
            raise RuntimeError(f"The server did less work than was asked: {reply}")
        return reply

    async def first_token(self, prompt: list[int], **fields: Any) -> float:
        """Return the seconds to the first token of a long reply, and hang up."""
        start = time.perf_counter()
        async with self.post(prompt, max_tokens=64, stream=True, **fields) as response:
            await response.content.readline()
            response.close()
            return time.perf_counter() - start

    async def idle(self) -> None:
        while True:
            async with self.http.get("/health") as response:
                if not any((await response.json()).values()):
                    return
            await asyncio.sleep(0.02)


def predictor(
    artifact: Path, *flags: str, source: Path | None = None
) -> AbstractAsyncContextManager[Server]:
    """`source` is the `src` folder of another version of modelyard."""
    python = ["env", f"PYTHONPATH={source}", sys.executable] if source else [sys.executable]
    return _serve([*python, "-m", "modelyard.services.predictor", str(artifact), *flags])


def llama_server(
    program: Path, gguf: Path, threads: int, flags: list[str]
) -> AbstractAsyncContextManager[Server]:
    shared_prompt = ["--parallel", "8", "--kv-unified", "--ctx-size", "2048", "--cache-ram", "0"]
    command = [str(program), "--model", str(gguf), "--threads", str(threads), "--offline"]
    return _serve([*command, *shared_prompt, *flags])


@contextlib.asynccontextmanager
async def _serve(command: list[str]) -> AsyncIterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.perf_counter()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}",
                raise_for_status=True,
                timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS),
                connector=aiohttp.TCPConnector(force_close=True),
            ) as http:
                while not await _is_healthy(http):
                    if process.poll() is not None or time.perf_counter() - start > START_SECONDS:
                        log.seek(0)
                        sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                    await asyncio.sleep(0.05)
                yield Server(http, process.pid, time.perf_counter() - start)
        finally:
            process.terminate()


async def _is_healthy(http: aiohttp.ClientSession) -> bool:
    try:
        async with http.get("/health"):
            return True
    except aiohttp.ClientError:
        return False
