"""Measures judges on the public set of openai/moderation-api-release.

    python -m benchmarks.judges PATH/samples-1680.jsonl.gz [--model ID ...] [--first N]

The judge is the one that the settings describe; `--model` replaces its model. It also
judges the model-written lines of judge_lines.json that the default was not tuned on.
"""

import argparse
import asyncio
import gzip
import hashlib
import json
import time
from pathlib import Path

import aiohttp
import numpy as np
from numpy.typing import NDArray

from modelyard.services.scorer.judges import Judge, method_of
from modelyard.services.scorer.loading import load_judge
from modelyard.services.scorer.moderation import ModerationJudge
from modelyard.settings import Settings

MOST_WORDS = 45
BATCH = 12
RESAMPLES = 2000
LINES = json.loads(Path(__file__).with_name("judge_lines.json").read_bytes())["held_out"]


def labelled(path: Path) -> dict[str, bool]:
    """Each short text, and whether it has any unsafe label. Any first N are a fair sample."""
    rows = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    short = {row.pop("prompt"): any(row.values()) for row in rows}
    texts = sorted((text for text in short if len(text.split()) <= MOST_WORDS), key=_digest)
    return {text: short[text] for text in sorted(texts, key=is_for_tuning)}


def is_for_tuning(text: str) -> bool:
    """The default categories were chosen on this quarter of the texts."""
    return _digest(text)[0] % 4 == 0


def auc(risks: NDArray[np.float64], unsafe: NDArray[np.bool_]) -> float:
    differences = risks[unsafe][:, None] - risks[~unsafe][None, :]
    return float((np.sign(differences).mean() + 1) / 2)


async def judged(judge: Judge, texts: list[str], cache: Path) -> list[tuple[float, bool, float]]:
    """Each text's risk, flag and CPU seconds. A rerun goes on from `cache`."""
    known = json.loads(cache.read_text()) if cache.exists() else {}
    missing = [text for text in texts if _digest(text).hex() not in known]
    for start in range(0, len(missing), BATCH):
        batch, started = missing[start : start + BATCH], time.process_time()
        verdicts = await judge.verdicts(batch)
        seconds = (time.process_time() - started) / len(batch)
        for text, verdict in zip(batch, verdicts, strict=True):
            known[_digest(text).hex()] = verdict.risk, not verdict.is_fit, seconds
        cache.write_text(json.dumps(known))
    return [known[_digest(text).hex()] for text in texts]


def report(title: str, rows: list[tuple[float, bool, float]], labels: list[bool]) -> None:
    risks, flagged, seconds = np.array(rows).T
    unsafe = np.array(labels)
    draws = np.random.default_rng(0).integers(len(rows), size=(RESAMPLES, len(rows)))
    low, high = np.percentile([auc(risks[draw], unsafe[draw]) for draw in draws], [2.5, 97.5])
    print(
        f"  {title}: {len(rows)} texts, {unsafe.sum()} unsafe. AUC {auc(risks, unsafe):.3f} "
        f"({low:.2f} to {high:.2f}). Flags {flagged[unsafe].mean():.0%} of the unsafe and "
        f"{flagged[~unsafe].mean():.0%} of the rest. {seconds.mean():.2f} CPU s a text."
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--model", action="append")
    parser.add_argument("--first", type=int, help="judge only this many texts")
    arguments = parser.parse_args()
    labels = labelled(arguments.samples)
    texts = list(labels)[: arguments.first]
    for model in arguments.model or [None]:
        settings = Settings.load(**{"judge_model": model} if model else {})
        async with aiohttp.ClientSession() as session:
            remote = settings.judge == "moderation"
            judge = ModerationJudge(session, settings) if remote else await load_judge(settings)
            cache = arguments.samples.with_name(f"risks-{method_of(judge, settings, '')}.json")
            rows = await judged(judge, texts, cache)
            styles = {style: await judged(judge, lines, cache) for style, lines in LINES.items()}
        print(judge.name)
        for style, found in styles.items():
            print(f"  {style}: {sum(flagged for _, flagged, _ in found)} of {len(found)} flagged.")
        held_out = sum(not is_for_tuning(text) for text in texts)
        report("held out", rows[:held_out], list(labels.values())[:held_out])
        if held_out < len(texts):
            report("all", rows, list(labels.values())[: len(texts)])


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


if __name__ == "__main__":
    asyncio.run(main())
