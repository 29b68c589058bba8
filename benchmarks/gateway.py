"""What the gateway adds to a direct call, and how fast it lists 10,000 records.

    python -m benchmarks.gateway

NATS and the gateway are real processes. The inference service is the tests' stand-in, which
answers at once, so that the difference is not lost in a model's own time.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from huggingface_hub import hf_hub_download

from modelyard import Settings
from modelyard.schemas.arena import Rating
from modelyard.schemas.record import Record
from modelyard.schemas.stages import Rated
from modelyard.stack.nats_binary import find_nats_server
from modelyard.state.keys import Keys
from modelyard.stores.opening import open_store
from modelyard.system.processes import free_port
from tests.gateway.harness import deployed_record
from tests.nats_server import NatsServer
from tests.records import ARTIFACT
from tests.stack_process import Home
from tests.vllm_standin import VllmStandin
from tests.yard import Yard

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The keeper climbed the stairs at dusk, lit the lamp and watched the boats come home."
MODEL = "model_v0"
WARM_UP = 20

Call = Callable[[], Awaitable[object]]


def rating(number: int) -> Rating:
    middle = 900 + number * 37 % 300
    interval = (middle - 20, middle + 20)
    return Rating(celo_rating=middle, celo_interval=interval, num_battles=90, num_wins=40, pool="p")


async def fill(yard: Yard, endpoint: str, count: int) -> None:
    async with open_store(yard.settings, yard.state.installation) as store:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            await store.write(
                ARTIFACT.key, name, Path(hf_hub_download(TOKENIZER, name)).read_bytes()
            )
    usual = deployed_record(MODEL, endpoint, {"best_of": 8}, developer_uid="ada")

    def record(number: int) -> Record:
        status = "deployed" if number < 200 else "torndown"
        own = {"submission_id": f"model_v{number}", "status": status, "rating": rating(number)}
        return usual.model_copy(update=own)

    for first in range(0, count, 100):
        numbers = range(first, min(count, first + 100))
        await asyncio.gather(*(yard.state.records.create(record(number)) for number in numbers))


@contextlib.asynccontextmanager
async def gateway(yard: Yard, nats_url: str) -> AsyncIterator[aiohttp.ClientSession]:
    """A developer's session with a gateway that is ready."""
    port = free_port()
    home = Home(yard.settings.home, nats_url=nats_url, gateway_port=port, requests_per_minute=10**6)
    _, key = await (await Keys.open(yard.state.link)).create("ada", "developer")
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    process, start = home.spawn("service", "gateway", stderr=subprocess.DEVNULL), time.monotonic()
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as session:
            while process.poll() is None:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    await fetch(session, "/me")
                    break
                await asyncio.sleep(0.05)
            print(f"The gateway was ready after {time.monotonic() - start:.1f} s.\n")
            yield session
    finally:
        process.terminate()
        process.wait()


async def fetch(session: aiohttp.ClientSession, url: str, body: str | None = None) -> bytes:
    async with session.request("POST" if body else "GET", url, data=body) as response:
        response.raise_for_status()
        return await response.read()


async def milliseconds(call: Call) -> float:
    start = time.perf_counter()
    await call()
    return (time.perf_counter() - start) * 1000


def requests() -> dict[str, tuple[str, dict[str, Any]]]:
    def chat(count: int, **more: Any) -> tuple[str, dict[str, Any]]:
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": f"{n}. {SENTENCE}"} for n in range(count)]
        return "/v1/chat/completions", {"model": MODEL, "messages": messages, **more}

    history = [{"sender": "user", "message": SENTENCE}]
    return {
        "completion": ("/v1/completions", {"model": MODEL, "prompt": SENTENCE}),
        "Chaiverse chat, 1 message": (f"/models/{MODEL}/chat", {"chat_history": history}),
        "OpenAI chat, 1 message": chat(1),
        "OpenAI chat, streamed": chat(1, stream=True),
        "OpenAI chat, 31 messages": chat(31),
        "OpenAI chat, 201 cut to fit": chat(201),
    }


async def compare(session: aiohttp.ClientSession, server: VllmStandin, rounds: int) -> None:
    print(f"{'ms':30}{'direct':>8}{'gateway':>9}{'ratio':>7}{'added':>7}{'added p90':>11}")
    async with aiohttp.ClientSession(server.endpoint) as plain:
        for name, (path, body) in requests().items():
            through = partial(fetch, session, path, json.dumps(body))
            await through()
            # The direct call is the very request that the gateway makes, its prompt ready-made.
            direct = partial(fetch, plain, "/v1/completions", json.dumps(server.requests[-1]))
            pairs = [
                (await milliseconds(direct), await milliseconds(through))
                for _ in range(WARM_UP + rounds)
            ]
            alone, behind = map(statistics.median, zip(*pairs[WARM_UP:], strict=True))
            added = statistics.quantiles((b - a for a, b in pairs[WARM_UP:]), n=10)
            medians = f"{alone:8.2f}{behind:9.2f}{behind / alone:7.1f}"
            print(f"{name:30}{medians}{added[4]:7.2f}{added[8]:11.2f}")


async def lists(session: aiohttp.ClientSession, yard: Yard) -> None:
    print(f"\n{'ms, median of 9':30}{'after a change':>16}{'again':>8}")
    for path in ("/models/", "/submissions?search=v12", "/leaderboard?limit=500", "/leaderboard"):
        call, times = partial(fetch, session, path), []
        for number in range(1, 10):
            await yard.state.records.commit(MODEL, Rated(rating=rating(number)))
            times.append((await milliseconds(call), await milliseconds(call)))
        changed, again = map(statistics.median, zip(*times, strict=True))
        print(f"{path:30}{changed:16.1f}{again:8.1f}")


async def main(records: int, rounds: int) -> None:
    settings = Settings()
    program = await find_nats_server(settings.nats_server, settings.cache)
    with tempfile.TemporaryDirectory() as folder, NatsServer(program, Path(folder, "bus")) as nats:
        async with (
            Yard(nats.url, Path(folder, "home")) as yard,
            VllmStandin(reply=SENTENCE) as server,
        ):
            await fill(yard, server.endpoint, records)
            async with gateway(yard, nats.url) as session:
                await compare(session, server, rounds)
                await lists(session, yard)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=200)
    asyncio.run(main(**vars(parser.parse_args())))
