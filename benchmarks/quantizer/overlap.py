"""The whole stage from a throttled Hub to a throttled store, against its three legs alone."""

import asyncio
import time
from pathlib import Path

from benchmarks.quantizer.checkpoints import generate
from benchmarks.quantizer.measuring import clear, print_row, run_warm
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.plan import make_plan
from modelyard.services.quantizer.shards import divide
from modelyard.stores.folder import FolderStore
from tests.hub_standin import HubStandin

_REPO = "benchmark/eight-shards"
_MB_PER_SECOND = ((125, 125), (250, 125))  # from the Hub, and to the store


class _SlowStore(FolderStore):
    def __init__(self, root: Path, bytes_per_second: float) -> None:
        super().__init__(root)
        self._rate = bytes_per_second

    async def move_in(self, key: str, name: str, file: Path) -> None:
        await asyncio.sleep(file.stat().st_size / self._rate)
        await super().move_in(key, name, file)


async def measure_overlap(root: Path) -> None:
    model, out = generate(root, "1B", shards=8), root / "out"
    print_row("MB/s in, out", "download s", "quantize s", "store s", "stage s", "over slowest")
    with HubStandin() as hub:
        hub.publish(_REPO, model)
        for down, up in _MB_PER_SECOND:
            hub.bytes_per_second, store = down * 1e6, _SlowStore(root, up * 1e6)
            legs = [await _download(hub.url, root), await run_warm(model, out, "w8a8")]
            started = time.perf_counter()
            for file in sorted(out.glob("*.safetensors")):
                await store.move_in(out.name, file.name, file)
            legs.append(time.perf_counter() - started)

            clear(out)
            started = time.perf_counter()
            plan = await make_plan(_REPO, revision=None, scheme="w8a8", hub_url=hub.url, token="")
            await build_artifact(plan, store, out.name, device="cpu")
            stage = time.perf_counter() - started
            print_row(f"{down}, {up}", *legs, stage, stage / max(legs))
    clear(out)


async def _download(url: str, root: Path) -> float:
    plan = await make_plan(_REPO, revision=None, scheme="w8a8", hub_url=url, token="")
    started = time.perf_counter()
    async with plan.sources[0].connected():
        for shard in divide(plan.weights):
            await shard.file.download(shard.span, root / "download", lambda _: None)
            (root / "download").unlink()
    return time.perf_counter() - started
