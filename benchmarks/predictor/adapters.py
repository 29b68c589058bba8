"""Measures 8 rank-16 LoRAs on one base: speed, memory, and how they differ from peft and a merge.

The adapters are random, and change every linear layer of the decoder.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import peft
import psutil
import torch
from torch import Tensor

from benchmarks.predictor.reference import load_reference, mean_kl
from benchmarks.predictor.servers import Prompts, Server, predictor
from modelyard.schemas.artifact import Scheme
from modelyard.services.predictor.adapters import Adapter
from modelyard.services.predictor.adapters.files import AdapterFiles
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.models import Feed, LanguageModel
from modelyard.services.predictor.models.loading import load_model
from modelyard.services.predictor.options import Options
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.plan import make_plan
from modelyard.stores.folder import FolderStore
from tests import real_model
from tests.tiny_models import build_adapter

NAMES = [f"lora{seed}" for seed in range(8)]
RANK, ALPHA, STRENGTH = 16, 32, 0.05
PROMPT, REPLY = 48, 64
LEAST_SPEED, MOST_MEMORY, MOST_GAP = 0.7, 1.3, 0.002
SCHEMES: list[Scheme] = ["w8a8", "none"]


class Turn(NamedTuple):
    tokens_a_second: float
    cpu_seconds: float


def report(name: str, figure: str, target: str = "", *, met: bool = True) -> bool:
    verdict = f"{target}: {'met' if met else 'MISSED'}" if target else ""
    print(f"{name:52}{figure:40}{verdict}", flush=True)
    return met


async def quantized(source: Path, scheme: Scheme, work: Path) -> Path:
    """A LoRA is merged."""
    plan, key = await make_plan(str(source), revision=None, scheme=scheme), source.name + scheme
    if not (work / key).exists():
        await build_artifact(plan, FolderStore(work), key, device="cpu", verify=False)
    return work / key


async def chats(server: Server, prompts: Prompts, models: list[str]) -> Turn:
    """Send a chat to each model at once."""
    process = psutil.Process(server.pid)
    start, spent = time.perf_counter(), sum(process.cpu_times()[:2])
    await asyncio.gather(
        *(server.complete(prompts.fresh(PROMPT), 1, REPLY, model=model) for model in models)
    )
    speed = len(models) * REPLY / (time.perf_counter() - start)
    return Turn(speed, sum(process.cpu_times()[:2]) - spent)


async def serving(base: Path, adapters: Path, repeats: int) -> list[bool]:
    # Past prefixes would grow from one reading of the memory to the next.
    flags = ["--served-model-name", "base", "--device", "cpu", "--prefix-cache-mb", "0"]
    prompts, sizes, pairs = Prompts(base), [], []
    async with predictor(base, *flags, "--adapters", str(adapters)) as server:
        for models in (NAMES[:1] * len(NAMES), NAMES):
            await chats(server, prompts, models)
            await asyncio.sleep(2)  # an idle predictor hands back its free memory
            sizes.append(psutil.Process(server.pid).memory_info().rss / 1e6)
        # The sides take turns, so that a slow spell of the machine hits both.
        for number in range(repeats):
            order = (1, -1)[number % 2]
            sides = [NAMES, ["base"] * len(NAMES)][::order]
            pairs.append([await chats(server, prompts, side) for side in sides][::order])
    one, eight = sizes
    ratios = [ours.tokens_a_second / theirs.tokens_a_second for ours, theirs in pairs]
    ours, theirs = (median(t.tokens_a_second for t in side) for side in zip(*pairs, strict=True))
    speed, by_cpu = median(ratios), median(b.cpu_seconds / a.cpu_seconds for a, b in pairs)
    return [
        report(
            "tokens a second on 8 adapters, against the base",
            f"{speed:.0%} ({min(ratios):.0%} to {max(ratios):.0%}; {ours:.0f}, {theirs:.0f})",
            f"at least {LEAST_SPEED:.0%}",
            met=speed >= LEAST_SPEED,
        ),
        report("the same by the server's CPU time", f"{by_cpu:.0%}"),
        report(
            "memory with 8 adapters, against one",
            f"{eight / one:.2f}x ({eight:.0f} MB, {one:.0f} MB)",
            f"at most {MOST_MEMORY}x",
            met=eight / one <= MOST_MEMORY,
        ),
    ]


def load(artifact: Path, adapters: Path | None = None) -> LanguageModel[Any]:
    options = Options(artifact, device="cpu", adapters=adapters, prefix_cache_mb=0)
    return load_model(Checkpoint(artifact), options)


def attach(model: LanguageModel[Any], folder: Path) -> Adapter:
    files = AdapterFiles(folder, model.targets, RANK)
    adapter = model.arena.claim(files.form)
    assert adapter
    files.read_into(model.arena.factors(adapter))
    return adapter


@torch.inference_mode()
def logits(
    model: LanguageModel[Any], texts: list[list[int]], adapters: Sequence[Adapter | None]
) -> Tensor:
    """Those of each text's last REPLY positions, with all the texts in each step."""
    caches = [
        model.open(text[:PROMPT], 1, REPLY, adapter)
        for text, adapter in zip(texts, adapters, strict=True)
    ]
    steps = [model.forward([Feed.prompt(cache, PROMPT) for cache in caches])]
    for tokens in list(zip(*texts, strict=True))[PROMPT:]:
        feeds = [Feed.reply(cache, {0: token}) for cache, token in zip(caches, tokens, strict=True)]
        steps.append(model.forward(feeds))
    return torch.stack(steps, dim=1)


@torch.inference_mode()
def plain_logits(model: Any, texts: list[list[int]]) -> Tensor:
    found: Tensor = model(torch.tensor(texts), logits_to_keep=REPLY).logits
    return found


def peft_logits(base: Path, adapters: Path, texts: list[list[int]]) -> Tensor:
    model, rows = load_reference(base), []
    for name, text in zip(NAMES, texts, strict=True):
        adapted = peft.PeftModel.from_pretrained(model, adapters / name)
        rows.append(plain_logits(adapted, [text]))
        model = adapted.unload()
    return torch.cat(rows)


async def accuracy(source: Path, adapters: Path, work: Path) -> list[bool]:
    prompts, first, met = Prompts(source), adapters / NAMES[0], []
    texts = [prompts.fresh(PROMPT + REPLY - 1) for _ in NAMES]
    exactly_merged = peft.PeftModel.from_pretrained(load_reference(source), first)
    exact, plain = plain_logits(exactly_merged.merge_and_unload(), texts), [None] * len(texts)
    for scheme in SCHEMES:
        base = await quantized(source, scheme, work)
        model = load(base, adapters)
        loaded = [attach(model, adapters / name) for name in NAMES]
        gap = float((logits(model, texts, loaded) - peft_logits(base, adapters, texts)).abs().max())
        name = f"{scheme}: largest gap from peft's logits"
        met.append(report(name, f"{gap:.1e}", f"at most {MOST_GAP}", met=gap <= MOST_GAP))
        attached = logits(model, texts, loaded[:1] * len(texts))
        merged = logits(load(await quantized(first, scheme, work)), texts, plain)
        for name, reference, found in [
            ("attached, from the merged artifact", merged, attached),
            ("attached, from a float32 merge", exact, attached),
            ("merged artifact, from a float32 merge", exact, merged),
            ("bare base, from a float32 merge", exact, logits(model, texts, plain)),
        ]:
            report(f"{scheme}: KL of {name}", f"{mean_kl(reference, found):.2g}")
    return met


async def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.predictor.adapters", description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="turns of each side")
    parser.add_argument("--only", choices=["serving", "accuracy"])
    arguments = parser.parse_args()
    source = real_model.download()
    met = []
    with tempfile.TemporaryDirectory() as scratch:
        work, adapters = Path(scratch), Path(scratch, "adapters")
        for seed, name in enumerate(NAMES):
            build_adapter(
                adapters / name, source, seed=seed, rank=RANK, alpha=ALPHA, strength=STRENGTH
            )
        if arguments.only != "accuracy":
            met += await serving(await quantized(source, "w8a8", work), adapters, arguments.repeats)
        if arguments.only != "serving":
            met += await accuracy(source, adapters, work)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
