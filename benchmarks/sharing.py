"""What variants cost, with sharing on and off: `python -m benchmarks.sharing [PART...]`.

Each part runs on a fresh local stack, once for each side. Nothing is profiled or scored.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from modelyard import Client, Settings
from modelyard.schemas.record import Record
from modelyard.services import NAMES
from modelyard.serving import ServiceSpec
from modelyard.serving.engines import find_devices
from modelyard.serving.placement import place
from modelyard.stack.supervisor import local_stack
from modelyard.system.processes import free_port
from tests.real_model import MODEL, download
from tests.tiny_models import build_adapter

VARIANTS, ADAPTERS, MODELS, ROOM_FOR = 20, 8, 12, 3
REPLY_TOKENS = 64

Figures = dict[str, float]


@dataclass(frozen=True)
class Yard:
    settings: Settings
    client: Client
    http: aiohttp.ClientSession

    async def deploy(self, model: Path | str, **fields: Any) -> tuple[Record, float]:
        start = time.perf_counter()
        record = await self.client.submit(model, wait=True, **fields)
        if record.status != "deployed":
            raise SystemExit(f"{record.submission_id} failed: {record.status_reason}")
        return record, time.perf_counter() - start

    def servers(self) -> list[psutil.Process]:
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if "modelyard.services.predictor" in (words := process.info["cmdline"] or [])
            and any(word.startswith(str(self.settings.home)) for word in words)
        ]

    async def megabytes(self) -> float:
        """Pages that several servers map are counted once."""
        await asyncio.sleep(3)  # an idle predictor hands back its free memory
        return sum(server.memory_full_info().pss for server in self.servers()) / 1e6

    async def tokens_a_second(self, records: Sequence[Record]) -> float:
        async def chat(record: Record) -> int:
            body = {"prompt": f"{time.time_ns()} is", "max_tokens": REPLY_TOKENS}
            url = f"{record.endpoint}/v1/completions"
            async with self.http.post(url, json=body | {"ignore_eos": True}) as response:
                return (await response.json())["usage"]["completion_tokens"]

        start = time.perf_counter()
        return sum(await asyncio.gather(*map(chat, records))) / (time.perf_counter() - start)


@contextlib.asynccontextmanager
async def open_yard(**given: Any) -> AsyncIterator[Yard]:
    with tempfile.TemporaryDirectory() as home:
        own = {"nats_url": None, "evaluations": (), "engine": "predictor", "serving_device": "cpu"}
        settings = Settings(home=Path(home), gateway_port=free_port(), **own, **given)
        async with (
            local_stack(settings, NAMES),
            Client(settings=settings) as client,
            aiohttp.ClientSession(raise_for_status=True) as http,
        ):
            yield Yard(settings, client, http)


def seconds_to_ready(record: Record) -> float:
    """The stress check starts when it gets `service.ready`."""
    return (record.run_of("check").start - record.timestamp).total_seconds()


async def variants(share: bool, _: Sequence[Path]) -> Figures:
    async with open_yard(share_services=share) as yard:
        await yard.deploy(MODEL)
        one, seconds, apart = await yard.megabytes(), [], []
        for number in range(1, VARIANTS):
            params = {"temperature": 1 - number / 40}
            record, took = await yard.deploy(MODEL, generation_params=params)
            seconds.append(took)
            apart.append(took - record.stress.seconds)
        return {
            "a resubmission to deployed, s": statistics.median(seconds),
            "  without the stress check's requests, s": statistics.median(apart),
            "  the slowest, s": max(apart),
            f"{VARIANTS} variants: servers awake": len(yard.servers()),
            "  MB": (memory := await yard.megabytes()),
            "  times one's": memory / one,
        }


async def adapters(share: bool, loras: Sequence[Path]) -> Figures:
    async with open_yard(share_services=share) as yard:
        records = [(await yard.deploy(loras[0]))[0]]
        one = await yard.megabytes()
        records += [(await yard.deploy(lora))[0] for lora in loras[1:ADAPTERS]]
        servers, memory = len(yard.servers()), await yard.megabytes()
        ready = [seconds_to_ready(record) for record in records[1:]]
        base = [(await yard.deploy(MODEL))[0]] * ADAPTERS
        speeds = [[await yard.tokens_a_second(side) for side in (records, base)] for _ in range(5)]
        return {
            f"{ADAPTERS} adapters: servers awake": servers,
            "  MB": memory,
            "  times one's": memory / one,
            "a further adapter to service.ready, s": statistics.median(ready),
            "  the slowest, s": max(ready),
            f"{ADAPTERS} chats on {ADAPTERS} adapters, tokens/s": statistics.median(
                mixed for mixed, _ in speeds
            ),
            "  of the base's": statistics.median(mixed / plain for mixed, plain in speeds),
        }


async def crowd(share: bool, loras: Sequence[Path]) -> Figures:
    """Each model is another LoRA, merged."""
    async with open_yard() as yard:
        first, _ = await yard.deploy(loras[0], adapter="merge")
        each = place(ServiceSpec.of(first), *find_devices(yard.settings)).bytes
    async with open_yard(share_services=share, serving_memory=ROOM_FOR * each) as yard:
        records, awake, seconds = [], [], []
        for lora in loras:
            records.append((await yard.deploy(lora, adapter="merge"))[0])
            awake.append(len(yard.servers()))
        for record in records:
            start = time.perf_counter()
            if (await yard.client.chat(record.submission_id, "Hello!")).candidates:
                seconds.append(time.perf_counter() - start)
            awake.append(len(yard.servers()))
        return {
            f"{MODELS} models in the memory of {ROOM_FOR}: deployed": len(records),
            "  answered": len(seconds),
            "  most servers awake": max(awake),
            "  a chat that wakes one, s": statistics.median(seconds),
        }


PARTS = {part.__name__: part for part in (variants, adapters, crowd)}


async def main(parts: list[str]) -> None:
    base = download()
    with tempfile.TemporaryDirectory() as folder:
        loras = [
            build_adapter(f"{folder}/lora-{n}", base, seed=n, rank=16, alpha=32, strength=0.005)
            for n in range(MODELS)
        ]
        for lora in loras:
            config = lora / "adapter_config.json"
            config.write_text(config.read_text().replace(str(base), MODEL))
        print(f"{'':48}{'shared':>10}{'not shared':>12}")
        for name in parts or PARTS:
            on, off = [await PARTS[name](share, loras) for share in (True, False)]
            for figure in on:
                print(f"{figure:48}{on[figure]:10.4g}{off[figure]:12.4g}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    asyncio.run(main(parser.parse_args().parts))
