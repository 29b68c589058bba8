"""Trains a run that overfits and one that is ruined, and compares them beside a peft loop.

`python -m benchmarks.compare [FOLDER]`. Runs that FOLDER already holds are not trained again.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.compare.training import conversations, labelled, train, write_held_out
from benchmarks.sharing import open_yard
from modelyard.schemas.comparison import Comparison
from tests.real_model import MODEL


def peft_loop(adapters: Sequence[Path]) -> tuple[dict[str, float], float]:
    """Each adapter's loss, and the seconds that all took once the base was in memory."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    base(torch.tensor([[1, 2]]))
    start, losses = time.perf_counter(), {}
    for adapter in adapters:
        model, nats, tokens = PeftModel.from_pretrained(base, adapter).eval(), 0.0, 0
        for messages in conversations()[1]:
            batch = {
                name: torch.tensor([ids]) for name, ids in labelled(tokenizer, messages).items()
            }
            count = int((batch["labels"] >= 0).sum())
            with torch.inference_mode():
                nats, tokens = nats + model(**batch).loss.item() * count, tokens + count
        losses[str(adapter)], base = nats / tokens, model.unload()
    return losses, time.perf_counter() - start


async def compare(folder: Path, scheme: str) -> tuple[Comparison, float, float]:
    """The answer on both runs. For the first alone, the seconds to all losses and to the end."""
    async with open_yard() as yard:
        await yard.deploy(MODEL, scheme=scheme, preset="assistant")
        asked = {"data": folder / "heldout.jsonl", "scheme": scheme}
        start, to_losses = time.perf_counter(), None
        begun = await yard.client.compare(folder / "pirate", **asked)
        async for latest in yard.client.watch_comparison(begun.comparison_id):
            if to_losses is None and all(row.loss is not None for row in latest.rows):
                to_losses = time.perf_counter() - start
        to_the_end = time.perf_counter() - start
        both = await yard.client.compare(folder / "pirate", folder / "ruined", wait=True, **asked)
        return both, to_losses, to_the_end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--schemes", nargs="+", default=["none"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        if not (folder / "pirate").exists():
            train(folder / "ruined", learning_rate=5e-2, steps=6, save_steps=6)
            train(folder / "pirate")
        write_held_out(folder / "heldout.jsonl")
        theirs, peer_seconds = peft_loop(sorted(folder.glob("pirate/checkpoint-*")))
        theirs |= peft_loop(sorted(folder.glob("ruined/checkpoint-*")))[0]
        print(f"peft picks {Path(min(theirs, key=theirs.get)).name}, in {peer_seconds:.1f} s")
        for scheme in arguments.schemes:
            answer, to_losses, to_the_end = asyncio.run(compare(folder, scheme))
            print(f"\n{scheme}: {answer.verdict}")
            for row in answer.rows:
                off = "" if row.loss is None else f"{row.loss - theirs[row.model_repo]:+.1e}"
                print(f"  {row.label:24} peft {theirs[row.model_repo]:.4f} {off:9}", *row.flags)
            print(f"  all losses in {to_losses:.1f} s, {to_losses / peer_seconds:.2f} times peft's")
            print(f"  with the replies and flags: {to_the_end:.1f} s")


if __name__ == "__main__":
    main()
